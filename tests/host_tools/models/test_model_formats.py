import shutil
from pathlib import Path

import pytest

from host_tools.base.outputs import check_model_output
from host_tools.builder.steps import store_unchanged
from host_tools.builder.variants import RECIPES
from host_tools.converters.base import Converted
from host_tools.models.identify import format_of, identify
from host_tools.toolbox.conversion import publish
from sdk.app.model_files import config_for_file, version_of_file
from sdk.bundle.blob_directory import BlobDirectory
from sdk.errors import InputError
from sdk.runtimes import model_formats
from sdk.runtimes.backends import find_backend
from sdk.runtimes.model_formats import (
    BUNDLE,
    FORMATS,
    MODEL_SUFFIXES,
    ONNX,
    PYTORCH,
    TENSORRT,
    TFLITE,
    ModelFormat,
)
from sdk.runtimes.paired_files import find_weights
from tests import bundles

RUNNERS = Path(__file__).parents[3] / "sdk/checks/models"
PAIR = ModelFormat("pair", "a pair", (".graph",), b"PAIR", ("pair", "cpu"), weights_suffix=".bin")


def write_pair(path, weights):
    path.write_bytes(b"PAIR")
    path.with_suffix(".bin").write_bytes(weights)
    return Converted(path, path.with_suffix(".bin"))


def test_the_tables_agree():
    assert len(set(MODEL_SUFFIXES)) == len(MODEL_SUFFIXES)
    assert all(find_backend(*each.backend) for each in FORMATS if each != BUNDLE)
    assert {recipe.format for recipe in RECIPES.values()} <= set(FORMATS)


@pytest.mark.parametrize("name", ["plain", "wrong.plan"])
def test_magic_bytes_count_for_more_than_the_name(tmp_path, name):
    bundles.Keys().bundle(tmp_path / "m.edge", 2)
    files = {
        ONNX: RUNNERS / "pair.onnx",
        TFLITE: RUNNERS / "pair.int8.tflite",
        BUNDLE: tmp_path / "m.edge",
    }
    for expected, file in files.items():
        assert format_of(Path(shutil.copy(file, tmp_path / name))) == expected
        assert identify(file.read_bytes(), tmp_path).format == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    # Loading TorchScript runs its code, which nobody expects of a file that is named .onnx.
    [("plain", PYTORCH), ("m.CKPT", PYTORCH), ("m.trt", TENSORRT), ("m.onnx", ONNX)],
)
def test_without_magic_bytes_the_suffix_decides(tmp_path, name, expected):
    assert format_of(Path(shutil.copy(RUNNERS / "pair.pt", tmp_path / name))) == expected


def test_a_stored_pair_finds_its_weights_and_changes_with_them(tmp_path):
    blobs = BlobDirectory(tmp_path / "blobs")
    blobs.folder.mkdir()
    old, new = (store_unchanged(write_pair(tmp_path / "m.graph", x), blobs) for x in (b"1", b"2"))
    assert old.file != new.file
    assert find_weights(blobs.path(old.file), ".bin").read_bytes() == b"1"
    assert find_weights(blobs.path(new.file), ".bin") == blobs.path(new.weights)
    assert find_weights(tmp_path / "m.graph", ".bin") == tmp_path / "m.bin"


def test_a_pair_replaces_only_its_own_weights(tmp_path):
    output, weights = tmp_path / "out.graph", tmp_path / "out.bin"
    weights.write_bytes(b"firmware")
    with pytest.raises(InputError, match=r"out\.bin' exists, and is no part of out\.graph"):
        check_model_output(output, PAIR, ())
    with pytest.raises(InputError, match="name for weights"):
        check_model_output(tmp_path / "other.bin", PAIR, ())
    write_pair(output, b"old")
    assert check_model_output(output, PAIR, ()) == output
    assert publish(write_pair(tmp_path / "m.graph", b"new"), PAIR, output) == len(b"PAIRnew")
    assert weights.read_bytes() == b"new"


def test_an_app_needs_both_files_of_a_pair(tmp_path, monkeypatch):
    monkeypatch.setattr(model_formats, "FORMATS", (*FORMATS, PAIR))
    path = tmp_path / "m.graph"
    assert len({version_of_file(write_pair(path, x).path) for x in (b"1", b"2")}) == 2
    assert config_for_file(path).runtime == "pair"
    (tmp_path / "m.bin").unlink()
    with pytest.raises(InputError, match=r"no file .*m\.bin"):
        config_for_file(path)
