"""The folder that `edge collect` fills. It only ever adds files, and rows to its table.

`--samples` skips hidden folders, and reads neither JSON nor CSV. No sample lies in a sub-folder or
holds an array of labels, so nothing that the model suggested can pass for a label.
"""

import csv
import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from host_tools.base.outputs import csv_cell, starts_with
from host_tools.fleet.home import PRIVATE
from host_tools.samples.sources import COLLECTED_NAME, COLLECTED_TABLE
from sdk.app.metering.meter import holds_nan
from sdk.base.files import TEMPORARY_SUFFIX, write_atomically
from sdk.base.locks import locked
from sdk.base.text import file_trouble
from sdk.bundle.manifest import short
from sdk.bundle.release import split_name
from sdk.captures.capture import Capture
from sdk.captures.record import KINDS, Held
from sdk.errors import InputError
from sdk.interface import Array, Tensors

PREVIEWS, ANSWERS, UNUSABLE = ".previews", ".answers", ".unusable"
# A frame whose order of channels is not known lies in both, for a person to choose.
IF_RGB, IF_BGR = f"{UNUSABLE}/rgb", f"{UNUSABLE}/bgr"
_COLUMNS = (
    *("file", "device", "time", "model", "version", "kind", "reason"),
    *("model_labelled_class", "model_labelled_score", "model_labelled_objects"),
)
_NAMED_DIGITS = 16
# Outputs of more values get a file of their own.
_MOST_INLINE = 4096


class SampleFolder:
    def __init__(self, root: Path, name: str) -> None:
        self.root, self._name = root, name
        # A capture's JSON is written last, so it marks the capture as collected.
        found = (COLLECTED_NAME.search(path.stem) for path in root.rglob("*.json"))
        self._collected = {each[1] for each in found if each}

    def has(self, capture: Held) -> bool:
        return capture.id[:_NAMED_DIGITS] in self._collected

    def partial(self, capture: Held) -> Path:
        return self.root / ".collect" / f"{capture.id}.part"

    def place(self, held: Held) -> Path:
        """Each member of a release has its own inputs, and so its own folder."""
        return self.root if held.model == self._name else self.root / split_name(held.model)[1]

    def add(self, device: str, held: Held, capture: Capture) -> Path:
        """Write the capture durably, and return its sample's path."""
        about, folder = capture.about, self.place(held)
        time = datetime.fromtimestamp(int(about.time), UTC)
        stem = f"{device}-{time:%Y%m%d-%H%M%S}-{held.kind}-{held.id[:_NAMED_DIGITS]}"
        files: dict[str, bytes] = {}
        if capture.inputs:
            # `--samples` would refuse the whole folder for one NaN.
            files[f"{UNUSABLE}/" * holds_nan(capture.inputs) + f"{stem}.npz"] = _npz(capture.inputs)
        if capture.picture is not None and not about.has_channel_order:
            files[f"{IF_RGB}/{stem}.png"] = _png(capture.picture)
            files[f"{IF_BGR}/{stem}.png"] = _png(capture.picture[..., ::-1])
        elif capture.picture is not None:
            files[f"{PREVIEWS}/" * bool(files) + f"{stem}.png"] = _png(capture.picture)
        sample = next(iter(files))
        note: dict[str, object] = {
            "format": 1,
            "file": sample,
            "device": device,
            "time": time.isoformat(),
            "model": about.model,
            "version": short(about.version),
            "variant": about.variant,
            "kind": held.kind,
            "reason": about.reason,
            "labelled_by": "model",
            "suggestions": about.suggestions,
        }
        if _are_few_plain_values(capture.outputs):
            note["outputs"] = {name: each.tolist() for name, each in capture.outputs.items()}
        elif capture.outputs:
            files[f"{ANSWERS}/{stem}.npz"] = _npz(capture.outputs)
            note["outputs_file"] = f"{ANSWERS}/{stem}.npz"
        for name, content in files.items():
            _create(folder / name, content)
        self._add_row(
            folder / COLLECTED_TABLE, stem, [note[each] for each in _COLUMNS[:7]], capture
        )
        _create(folder / f"{stem}.json", msgspec.json.format(msgspec.json.encode(note)) + b"\n")
        self._collected.add(held.id[:_NAMED_DIGITS])
        return folder / sample

    def _add_row(self, table: Path, stem: str, row: list[object], capture: Capture) -> None:
        suggestions = capture.about.suggestions
        if suggestions is not None:
            best = [suggestions[0].name, suggestions[0].score] if suggestions else ["", ""]
            are_objects = not suggestions or suggestions[0].box is not None
            row += [*best, len(suggestions) if are_objects else ""]
        table = _own_table(table)
        held = table.read_bytes() if table.exists() else b""
        if stem.encode() in held:
            return
        # Excel needs the mark to read UTF-8.
        text = io.StringIO()
        text.write("\ufeff" if not held else "" if held.endswith(b"\n") else "\r\n")
        row += [""] * (len(_COLUMNS) - len(row))
        csv.writer(text).writerows([*([] if held else [_COLUMNS]), map(csv_cell, row)])
        table.touch(PRIVATE)
        try:
            with table.open("ab") as file:
                file.write(text.getvalue().encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(table, len(held))  # Half a row would swallow those that follow.
            raise


@contextmanager
def open_sample_folder(output: str | os.PathLike[str], name: str) -> Iterator[SampleFolder]:
    root = Path(output)
    work = root / ".collect"
    if root.exists() and not root.is_dir():
        raise InputError(f"'{root}' exists, and is a file. Give -o a folder.")
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        work.mkdir(mode=0o700, exist_ok=True)
        with locked(work / "lock", 5, "Another `edge collect`"):
            for cut_short in root.rglob(f".*.????????{TEMPORARY_SUFFIX}"):
                with suppress(OSError):
                    if any(f"-{kind}-" in cut_short.name for kind in KINDS):
                        cut_short.unlink()
            yield SampleFolder(root, name)
    except OSError as cause:
        trouble = file_trouble(cause, "write", root)
        raise InputError(f"{trouble} Nothing is lost, and the same command resumes.") from cause


def _own_table(path: Path) -> Path:
    """Pass over a table that is the user's, or that a spreadsheet has saved in another form."""
    heading, number = ",".join(_COLUMNS).encode(), 1
    while path.exists() and path.stat().st_size and not starts_with(path, heading):
        number += 1
        path = path.with_name(f"{Path(COLLECTED_TABLE).stem}-{number}.csv")
    return path


def _create(path: Path, content: bytes) -> None:
    """A file that is there is from an interrupted run, and the user may have edited it since."""
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, PRIVATE)


def _are_few_plain_values(outputs: Tensors) -> bool:
    """Whether JSON can hold them all."""
    arrays = outputs.values()
    if not 0 < sum(max(each.size, *each.shape, 1) for each in arrays) <= _MOST_INLINE:
        return False
    return all(it.size and (it.dtype.kind in "biuO" or _is_finite_float(it)) for it in arrays)


def _is_finite_float(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isfinite(array).all())


def _png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _npz(tensors: Tensors) -> bytes:
    """As `np.savez_compressed`, which cannot take every name."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w") as member:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
    return file.getvalue()
