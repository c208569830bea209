"""Reads class names from a table, such as a spreadsheet or a data frame."""

import contextlib
import csv
import io
import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from host_tools.samples.class_names.base import (
    JSON_HINT,
    NUMBER,
    Names,
    UnclearNames,
    are_characters,
    by_number,
    is_number,
)
from host_tools.samples.class_names.lines import from_column, is_comment, tidy
from sdk.base.text import file_trouble, format_limit, one_line
from sdk.base.zips import open_zip
from sdk.limits import MAX_TEXT_FILE_BYTES

Rows = Sequence[Sequence[str]]

# Commas come last, since names hold them more often than the others.
_DELIMITERS = "\t;|,"
# In order of preference. "label" and its like may head either column, and the cells decide.
_AMBIGUOUS_HEADINGS = ("label", "labels", "class", "classes", "category", "categories")
_NAME_HEADINGS = (
    "displayname",
    "classname",
    "classnames",
    "labelname",
    "categoryname",
    "name",
    "names",
)
_ID_HEADINGS = ("classid", "classindex", "classidx", "labelid", "categoryid", "index", "idx", "id")
_MAX_CELLS = 1_000_000
_COLUMNS_HINT = "Keep a column headed 'name', and one headed 'id' if the rows are in another order."


def has_headings(line: str) -> bool:
    """Whether a .txt file starts as a table does."""
    keys = [_key(cell) for cell in re.split(f"[{_DELIMITERS}]", line)]
    return (
        len(keys) > 1
        and any(keys)
        and set(keys) <= {"", *_AMBIGUOUS_HEADINGS, *_NAME_HEADINGS, *_ID_HEADINGS}
    )


def csv_rows(text: str) -> Rows:
    """Split the text into cells at the delimiter that most rows have."""
    tables = []
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
            tables.append([row for row in reader if not (row and is_comment(row[0]))])
    if not tables:
        raise UnclearNames(f"has a broken row. Save it as CSV again, or {JSON_HINT}.")
    return max(tables, key=lambda rows: sum(len(row) > 1 for row in rows))


def workbook_rows(path: Path) -> Rows:
    import openpyxl

    try:
        with open_zip(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_FILE_BYTES:
                raise ValueError(f"it unpacks to over {format_limit(MAX_TEXT_FILE_BYTES)}")
        # It warns of styles and extensions that it skips, none of which bears on the cells.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            share = _MAX_CELLS // len(book.worksheets)
            sheets = [rows for sheet in book.worksheets if (rows := _sheet_rows(sheet, share))]
    except OSError as cause:
        raise UnclearNames(f"does not open. {file_trouble(cause, 'read', path)}") from cause
    except Exception as cause:  # openpyxl lets each of its parsers' own errors through.
        raise UnclearNames(f"cannot be read: {one_line(cause)}. Save it as CSV.") from cause
    headed = [rows for rows in sheets if _has_name_heading(rows)]
    rows, *others = headed or sheets or [[]]
    if others:
        raise UnclearNames("has several sheets. Save the one with the class names as CSV.")
    for cell in itertools.chain.from_iterable(rows):
        if isinstance(cell, bool) or not isinstance(cell, str | int | float | None):
            raise UnclearNames(f"has a cell that Excel turned into {cell}. Format it as text.")
    return [["" if cell is None else str(cell) for cell in row] for row in rows]


def _has_name_heading(rows: Sequence[Sequence[object]]) -> bool:
    """Whether one of the first rows has a heading for names. A title may come before it."""
    return any(
        _key(str(cell)) in (*_NAME_HEADINGS, *_AMBIGUOUS_HEADINGS)
        for row in rows[:8]
        for cell in row
    )


def _sheet_rows(sheet: Any, max_cells: int) -> list[tuple[object, ...]]:
    sheet.reset_dimensions()
    rows, cells = [], 0
    for row in sheet.iter_rows(values_only=True):
        # A distant cell makes openpyxl yield all the empty cells before it.
        if (cells := cells + len(row) + 1) > max_cells:
            raise ValueError(f"a sheet has over {max_cells:,} cells")
        rows.append(row)
    return rows if any(cell is not None for row in rows for cell in row) else []


def from_table(rows: Rows) -> Names:
    if not any(any(row[1:]) for row in rows):
        return _from_one_column([row[0] if row else "" for row in rows])
    filled = [row for row in rows if any(map(str.strip, row))]
    # A title has one cell, and so has the heading of a pandas frame beside its index.
    body = list(itertools.dropwhile(lambda row: sum(map(bool, row)) < 2, filled)) or filled
    if len(body) * max(map(len, body), default=0) > _MAX_CELLS:
        raise UnclearNames(f"has over {_MAX_CELLS:,} cells. {_COLUMNS_HINT}")
    columns = [cells for cells in itertools.zip_longest(*body, fillvalue="") if any(cells)]
    if len(columns) < 2:
        return _from_one_column(columns[0] if columns else ())

    headings = [_key(cells[0]) for cells in columns]
    has_heading = any(key in (*_NAME_HEADINGS, *_ID_HEADINGS) for key in headings) and not any(
        _numbers(cells) for cells in columns
    )
    if has_heading or any(_numbers(cells[1:]) and not _numbers(cells) for cells in columns):
        columns = [cells[1:] for cells in columns]
    else:
        headings = [""] * len(columns)
    if not columns[0]:
        return ()
    name_column, number_column = _choose_columns(headings, columns)

    names = columns[name_column]
    names = names if are_characters(names) else tuple(map(tidy, names))
    if not any(names):
        return ()
    if "" in names and not are_characters(names):
        raise UnclearNames(f"has no name in row {names.index('') + 1} of its classes. Fill it in.")
    if broken := [name for name in names if "\n" in name]:
        raise UnclearNames(f"has a broken row, {one_line(broken[0])!r}. Keep a name on one line.")
    return names if number_column is None else by_number(_numbers(columns[number_column]), names)


def _from_one_column(cells: Sequence[str]) -> Names:
    names = from_column(cells)
    if len(names) < 2:
        return names
    # pandas heads a column that has no name with 0.
    is_unnamed = names[0] == "0" and not any(len(x) < 2 or x[0].isdigit() for x in names[1:])
    return (
        names[1:]
        if is_unnamed or _key(names[0]) in (*_NAME_HEADINGS, *_AMBIGUOUS_HEADINGS)
        else names
    )


def _choose_columns(headings: Sequence[str], columns: Rows) -> tuple[int, int | None]:
    """Return the column of the names, and that of their class numbers if there is one."""

    def headed(keys: Sequence[str], among: Sequence[int]) -> list[int]:
        return [place for key in keys for place in among if headings[place] == key][:1]

    places = range(len(columns))
    numeric = [place for place in places if _numbers(columns[place])]
    texts = [place for place in places if place not in numeric]
    named = headed(_NAME_HEADINGS, places) or headed(_AMBIGUOUS_HEADINGS, texts) or texts
    numeric = [place for place in numeric if place not in named]
    numbered = headed(_ID_HEADINGS, places) or headed(_AMBIGUOUS_HEADINGS, numeric)
    if not numbered:
        # Under a heading of another language, a column numbers the classes if it counts them.
        counting = [place for place in numeric if _counts_rows(_numbers(columns[place]))]
        numbered = counting if any(headings) else numeric
    numberings = {tuple(_numbers(columns[place])) for place in numbered}
    if len(named) != 1 or len(numberings) > 1 or not (numbered or any(headings)):
        row = ",".join(cells[0] for cells in columns if cells)
        raise UnclearNames(f"has unclear columns, as in {one_line(row)!r}. {_COLUMNS_HINT}")
    if numbered and numbered[0] not in numeric:
        stray = next((cell for cell in columns[numbered[0]] if not _numbers([cell])), "")
        raise UnclearNames(f"has {one_line(stray)!r} where a class number belongs. {_COLUMNS_HINT}")
    return named[0], numbered[0] if numbered else None


def _numbers(cells: Sequence[str]) -> list[int]:
    """Return the cells as integers, or [] unless all are. pandas may write 1 as 1.0."""
    digits = [re.sub(rf"^({NUMBER})\.0+$", r"\1", cell.strip()) for cell in cells]
    return list(map(int, digits)) if all(map(is_number, digits)) else []


def _counts_rows(numbers: Sequence[int]) -> bool:
    return min(numbers) <= 1 and len(set(numbers)) == len(numbers) > max(numbers) / 2


def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())
