"""`compare`, `bench` and `inspect`, given a deployed name or version in the place of a file."""

import pytest

import host_tools
from host_tools.retention.names import deployed_name
from sdk.errors import InputError
from tests.bundles import scaler
from tests.system.rig import scaler_bundle
from tests.tools import edge_json


def test_a_name_is_what_runs_and_a_version_is_that_version(tmp_path):
    first, second = (host_tools.deploy(scaler_bundle(tmp_path, n)).version for n in (2, 3))
    assert edge_json("inspect", "scaler")["version"] == second
    assert host_tools.inspect(f"scaler@{first[:6]}").version == first
    assert host_tools.inspect(first).version == first

    (tmp_path / "double.onnx").write_bytes(scaler(2))
    same = host_tools.compare(f"scaler@{first}", tmp_path / "double.onnx")
    assert not same.differs
    assert f"scaler@{first} is onnx-fp32 of scaler@{first}" in same.notes
    assert host_tools.compare(first, "scaler:onnx-fp32").differs

    [run] = host_tools.bench(f"scaler@{first}", seconds=0.05, threads=[1]).runs
    assert (run.model, run.version) == ("scaler", first)
    assert any(each.p50_ms for each in run.timings)

    with pytest.raises(InputError, match="The file 'scalar' does not exist"):
        host_tools.inspect("scalar")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model.onx", r"The file 'model.onx' does not exist\. Check the path\.$"),
        ("ocr", "a release that is not built yet"),
        ("empty", "is a folder"),
        ("ocr@12ab", "^There is no fleet"),
    ],
)
def test_without_a_fleet_a_mistaken_path_is_explained_as_one(tmp_path, monkeypatch, text, said):
    monkeypatch.chdir(tmp_path)
    for folder in ("ocr", "empty"):
        (tmp_path / folder).mkdir()
    (tmp_path / "ocr" / "edge.toml").touch()
    with pytest.raises(InputError, match=said):
        host_tools.inspect(text)


def test_a_file_is_never_taken_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yolo").touch()
    files = ("yolo", "m.onnx", "m.edge:onnx-int8", "models/m.ONNX", "./ocr", "/ocr", tmp_path)
    assert not any(map(deployed_name, files))
    assert deployed_name("ocr/rec@12ab:onnx-int8")[1:] == ("ocr@12ab", "rec", "onnx-int8")
