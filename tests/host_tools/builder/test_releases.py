"""What is refused before a release is built."""

import os

import pytest

import host_tools
from host_tools.builder.release.source import read_source
from sdk.errors import InputError
from sdk.limits import MAX_SIDE_FILE_BYTES, MAX_SIDE_FILES


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m.onnx", "dict.txt", "fr/dict.txt", "de/DICT.txt", "two/a.onnx", "ocr/a.onnx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "ocr/edge.toml").write_text('name = "ocr"\n[models.a]\nmodel = "a.onnx"\n')
    return tmp_path


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("m.onnx", {"files": ["nope.txt"]}, "nope.txt does not exist"),
        ("m.onnx", {"files": ["fr"]}, "is not a file"),
        ("m.onnx", {"files": "dict.txt"}, "as a list"),
        ("m.onnx", {"files": ["dict.txt", "fr/dict.txt"]}, "have the same name"),
        ("m.onnx", {"files": ["dict.txt", "de/DICT.txt"]}, "have the same name"),
        ("two", {}, "has no edge.toml"),
        ("ocr", {"files": ["dict.txt"]}, "`files` would be ignored"),
        ("ocr", {"max_drop": 2}, "`max_drop` would be ignored"),
        ("ocr", {"max_drop": 1}, "`max_drop` would be ignored"),
        ("x.edge", {"files": ["dict.txt"]}, "built already, so `files`"),
        ("ocr", {}, "^ocr/a: "),
    ],
)
def test_mistakes_name_their_cause(model, options, message):
    with pytest.raises(InputError, match=message):
        host_tools.deploy(model, **options)


@pytest.mark.parametrize(("path", "message"), [("*.onnx", "the pattern"), ("link", "a link whose")])
def test_a_pattern_or_a_broken_link_is_called_that(folder, path, message):
    (folder / "ocr/link").symlink_to("gone")
    (folder / "ocr/edge.toml").write_text(f'name = "ocr"\nfiles = ["{path}"]\nmodels.a = "a.onnx"')
    with pytest.raises(InputError, match=message):
        read_source("ocr", {}, [], "local")


@pytest.mark.parametrize("name", ["a\nb", "a\\b", "x" * 201, os.fsdecode(b"caf\xe9")])
def test_a_name_that_some_device_could_not_store_is_refused(folder, name):
    (folder / name).touch()
    with pytest.raises(InputError, match="cannot name a side file"):
        read_source("m.onnx", {}, [name], "local")


def test_side_files_are_bounded(folder):
    names = [f"{n}.txt" for n in range(MAX_SIDE_FILES + 1)]
    for name in names:
        (folder / name).touch()
    with pytest.raises(InputError, match=f"the limit is {MAX_SIDE_FILES}"):
        read_source("m.onnx", {}, names, "local")
    os.truncate("0.txt", MAX_SIDE_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_source("m.onnx", {}, names[:1], "local")


def test_a_link_keeps_its_own_name_and_a_repeat_counts_once(folder):
    (folder / "letters.txt").symlink_to("dict.txt")
    found = read_source("m.onnx", {}, ["dict.txt", "./dict.txt", "letters.txt"], "local")
    assert list(found.files) == ["dict.txt", "letters.txt"]


def test_a_bundle_never_overwrites_a_side_file(folder):
    (folder / "old.edge").write_text("data")
    with pytest.raises(InputError):
        host_tools.build("m.onnx", "old.edge", files=["old.edge"])
    assert (folder / "old.edge").read_text() == "data"
