"""Class names, in files as people and programs save them, and in their places among the outputs."""

import datetime
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import openpyxl
import pytest

from host_tools.samples.class_names import (
    ClassNames,
    find_class_names,
    place_names,
    read_class_names,
)
from sdk.errors import InputError
from sdk.runtimes.model_formats import ONNX, TFLITE
from tests.host_tools.builder.models import normal
from tests.sdk.accuracy.test_detections import CLASSES, grids, listed, with_objectness

PETS = ("cat", "dog", "bird")


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_class_names(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.txt", "\ufeffcat\r\n\r\n dog \r\nbird"),
        ("n.txt", "# classes of v2\ncat\ndog\nbird\n"),
        ("n.txt", '"cat"\n"dog"\n"bird"'),
        ("n.txt", "# pets\n2 bird\n0 cat\n1  dog\n"),
        ("n.txt", '0,cat\n1,"dog"\n2: bird'),
        ("n.txt", "bird,2\ncat,0\ndog,1\n"),
        ("n.txt", "id\tname\n0\tcat\n1\tdog\n2\tbird\n"),
        ("n.txt", "['cat', 'dog', 'bird']"),
        ("excel.csv", "sep=;\r\nTiere;\r\n;\r\nNr;Tier\r\n0;cat\r\n1;dog\r\n2;bird\r\n;\r\n"),
        ("excel.csv", '"2","bird",\n"0","cat",\n"1","dog",\n,,\n'),
        ("excel.csv", ",Class Name\n,cat\n,dog\n,bird\n"),
        ("pandas.csv", "name\ncat\ndog\nbird\n"),
        ("pandas.csv", "0\ncat\ndog\nbird\n"),
        ("pandas.csv", ",0\n0,cat\n1,dog\n2,bird\n"),
        ("pandas.csv", ",name,label\n0,bird,2.0\n1,cat,0.0\n2,dog,1.0\n"),
        ("pandas.csv", "name,count\ncat,700\ndog,20\nbird,5\n"),
        ("yamnet.csv", "index,mid,display_name\n0,/m/1,cat\n1,/m/2,dog\n2,/m/3,bird\n"),
        ("pandas.json", '{"name": {"0": "cat", "1": "dog", "2": "bird"}}'),
        ("pandas.json", '{"id":{"0":2,"1":0,"2":1},"name":{"0":"bird","1":"cat","2":"dog"}}'),
        ("pandas.json", json.dumps([{"id": n, "name": PETS[n]} for n in (2, 0, 1)])),
        ("data.yaml", "path: ../pets\nnames:\n  0: cat # a\n  1: dog\n  2: bird\n"),
        ("data.yaml", "nc: 3\nnames: ['cat', dog, bird]\n"),
        ("class_to_idx.json", '{"bird": 2, "cat": 0, "dog": 1}'),
        ("index.json", '{"0": ["n1", "cat"], "1": ["n2", "dog"], "2": ["n3", "bird"]}'),
        ("config.json", '{"dim": 8, "id2label": {"1": "dog", "0": "cat", "2": "bird"}}'),
    ],
)
def test_files_as_they_are_saved(read, name, content):
    assert read(name, content) == PETS


@pytest.mark.parametrize(
    "names",
    [
        ("0 to 12", "13 to 19", "20 to 64"),
        ("0 stars", "1 star", "2 stars"),
        ("class 0", "class 1", "class 2"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("[PAD]", "##ing", "#tag"),
        ("[", '"', "#", " ", "\u3000", "\xa0", "\u2028", "\x85", "\uf900", "", ",", "<unk>", "0"),
    ],
)
def test_lines_that_only_look_like_more_stay_whole(read, names):
    assert read("n.txt", "\r\n".join(names) + "\r\n") == names


@pytest.mark.parametrize(
    ("name", "content", "names"),
    [
        ("n.txt", "cafe\u0301\ntea\xa0cup", ("café", "tea cup")),
        ("n.txt", "0 cat\n1 dog\n3 bird", ("cat", "dog", "2", "bird")),
        ("tokens.txt", "<blk> 0\n  1\n, 2\n7 3\n", ("<blk>", " ", ",", "7")),
        ("n.csv", 'cat,\n"dog, big",', ("cat", "dog, big")),
        ("n.csv", "0;cat, small\n1;dog, big", ("cat, small", "dog, big")),
        ("n.csv", 'name\na\n" "\n","\n""""\n', ("a", " ", ",", '"')),
        ("n.csv", "id,name\n0,NA\n1,007\n", ("NA", "007")),
        ("n.yaml", "names: [no, on, null, 007, 1.50, 3]", ("no", "on", "null", "007", "1.50", "3")),
        ("n.yml", "PostProcess:\n  character_dict:\n  - '!'\n  - \u3000\n", ("!", "\u3000")),
        ("n.json", '{"0": 0, "10": 1, "2": 2}', ("0", "10", "2")),
        ("n.json", '{"labels": 0, "names": 1}', ("labels", "names")),
    ],
)
def test_text_stays_text(read, name, content, names):
    assert read(name, content) == names


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        *((each, ("Café", "Möhre", "Käse")) for each in ("utf-8", "cp1252", "utf-16", "utf-32")),
        ("cp1251", ("кошка", "собака", "птица")),
        ("cp932", ("ねこ", "いぬ", "自動車")),
    ],
)
def test_an_encoding_other_than_utf8_is_read_and_named(read, caplog, encoding, names):
    text = "".join(f"{number};{name}\r\n" for number, name in enumerate(names))
    assert read("n.csv", text.encode(encoding)) == names
    assert ("n.csv as " in caplog.text) == (encoding != "utf-8")


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "n.xlsx"
    for row in (["Pets"], [], ["ID", "Name"], [1, "dog"], [0, "cat"], [2, 747]):
        book.active.append(row)
    book.create_sheet().append(["notes"])
    book.save(path)
    assert read_class_names(path) == ("cat", "dog", "747")
    book.active.append([3, datetime.date(2020, 1, 2)])
    book.save(path)
    with pytest.raises(InputError, match="Format it as text"):
        read_class_names(path)
    book.create_sheet().append(["name"])
    book.save(path)
    with pytest.raises(InputError, match="several sheets"):
        read_class_names(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("n.json", '// saved today\n["cat", "dog"]', "not valid JSON.*line 1"),
        ("n.yaml", "names:\n  0: cat\n\t1: dog", "not valid YAML.*line 3"),
        ("n.txt", "a \n  \nb \n", "spaces around them"),
        ("n.csv", "id,name\n0,cat\n1,\n", "no name in row 2"),
        ("n.yaml", "nc: 3\ntrain: images", "no plain list"),
        ("n.json", '["cat", "\\ud83d"]', "not text"),
        ("n.txt", "cat,dog", "columns"),
        ("n.txt", "1 cat\n2 dog", "from 1"),
        ("n.txt", "pets\n0 cat\n1 dog", "but not 'pets'"),
        ("n.txt", "0 cat\n1 dog\n1 bird", "twice"),
        ("n.csv", "0,cat,n01\n1,dog,n02", "as in '0,cat,n01'"),
        ("n.csv", "id,name\n0,cat\n,dog\n", "where a class number belongs"),
        ("n.csv", "5,cat\n9,dog", "from 5"),
        ("n.csv", '0,"cat\nflap"\n1,dog', "broken row"),
        ("n.csv", ",,\n,,", "no class names"),
        ("n.xlsx", "cat\ndog", "Save it as CSV"),
    ],
)
def test_what_would_be_misread_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("stated", [str(dict(enumerate(PETS))), "cat\ndog\nbird", "cat, dog,bird"])
def test_a_models_own_names(stated):
    model = SimpleNamespace(format=ONNX, metadata={"classes": "3", "labels": stated})
    assert find_class_names(None, model) == ClassNames(PETS, given=False)
    assert find_class_names({"b": 1, "a": 0}, model) == ClassNames(("a", "b"), given=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [("labelmap.txt", "cat\ndog\nbird\n"), ("metadata.json", json.dumps({"names": PETS}))],
)
def test_the_names_packed_into_a_tflite_file(tmp_path, name, text):
    model = SimpleNamespace(format=TFLITE, metadata={}, path=tmp_path / "m.tflite")
    model.path.write_bytes(b"\0\0\0\0TFL3")
    assert find_class_names(None, model).names == ()
    with zipfile.ZipFile(model.path, "a") as archive:
        archive.writestr(name, text)
    assert find_class_names(None, model).names == PETS


def placed(names, **outputs):
    return place_names(ClassNames(tuple(names), given=True), [outputs]).names


def steps(width, usual):
    """Logits for 30 steps or boxes, most of which `usual` wins."""
    return normal(1, 30, width) + 4 * np.eye(width, dtype="f")[usual]


BOXES = np.abs(normal(1, 30, 4))


def test_ctcs_blank_is_where_the_model_has_it():
    assert placed("abc", y=steps(5, 0)) == ("", "a", "b", "c", " ")
    assert placed("a c", y=steps(4, 0)) == ("", "a", " ", "c")
    assert placed("abc", y=steps(4, 3)) == ("a", "b", "c", "")
    assert placed("abc", y=steps(4, 3).swapaxes(1, 2)) == ("a", "b", "c", "")
    assert placed("-abc", y=steps(4, 0)) == ("-", "a", "b", "c")


def test_the_background_is_where_the_model_has_it():
    assert placed(PETS, boxes=BOXES, y=steps(4, 0)) == ("background", *PETS)
    assert placed(PETS, boxes=BOXES, y=steps(4, 3)) == (*PETS, "background")
    assert placed("ab", boxes=BOXES, y=steps(3, 0)) == ("background", "a", "b")


@pytest.mark.parametrize(
    ("count", "outputs"),
    [
        (2, {"y": normal(1, 1)}),
        (3, {"features": normal(1, 64), "y": normal(1, 3, 1, 1)}),
        (3, {"y": normal(1, 3, 8, 8)}),
        (2, {"mask": normal(1, 1, 8, 8)}),
        (CLASSES, {"y": grids(1)}),
        (CLASSES, {"y": with_objectness(grids(1))}),
        (80, {"y": listed(grids(1))}),
        (20, {"y": normal(1, 125, 13, 13)}),
        (80, {"small": normal(1, 144, 8, 8), "large": normal(1, 144, 4, 4)}),
        (90, {"boxes": BOXES, "classes": np.ones((1, 30), "f"), "scores": normal(1, 30)}),
        (9, {"y": np.array([8])}),
    ],
)
def test_names_that_fit_stay_as_they_are(count, outputs):
    names = tuple(f"class {number}" for number in range(count))
    assert placed(names, **outputs) == names


@pytest.mark.parametrize(
    ("names", "outputs", "counts"),
    [
        (PETS, {"y": normal(1, 4)}, "3 class names for 4 scores"),
        (PETS, {"y": np.uint8([[0, 1, 0, 0]])}, "3 class names for 4 scores"),
        ("abc", {"y": normal(1, 5)}, "3 class names for 5 scores"),
        ("abc", {"y": steps(6, 0)}, r"3 class names .*30, 6\)"),
        ("abc", {"y": steps(7, 0)}, r"3 class names .*30, 7\)"),
        ("abc", {"y": steps(4, 1)}, r"3 class names .*30, 4\)"),
        ("abc", {"y": steps(5, 4)}, r"3 class names .*30, 5\)"),
        (PETS, {"y": steps(4, 0)}, r"3 class names .*30, 4\)"),
        (PETS, {"y": normal(1, 4, 8, 8)}, r"3 class names .*4, 8, 8\)"),
        (("a1", "b1"), {"boxes": BOXES, "y": steps(3, 0) - 9}, r"2 class names .*30, 3\)"),
        (["pet"] * (CLASSES - 1), {"y": grids(1)}, f"{CLASSES - 1} class names for {CLASSES} "),
        (PETS, {"y": np.array([8])}, "3 class names for at least 9"),
    ],
)
def test_any_other_count_is_an_error_with_both_counts(names, outputs, counts):
    with pytest.raises(InputError, match=counts):
        placed(names, **outputs)


def test_a_models_own_names_that_do_not_fit_are_left_out():
    names, (note,) = place_names(ClassNames(PETS), [{"features": normal(1, 64)}])
    assert names == () and "3 class names for 64 scores" in note
