"""Two projects whose models are both called best.onnx."""

import zipfile
from pathlib import Path

import onnx
import pytest

import host_tools
import sdk
from sdk.errors import InputError
from tests.bundles import X
from tests.tools import edge

QUICK = {"variants": ["onnx-fp32"]}


def save(folder, operator, number):
    ends = "g (float[N,4] x) => (float[N,4] y)"
    text = f"{ends} <float n = {{{number}}}> {{ y = {operator}(x, n) }}"
    Path(folder).mkdir(exist_ok=True)
    path = Path(folder, "best.onnx")
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), path)
    return path


def answer():
    return sdk.load("best").infer(X * 0 + 1)[0, 0]


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return host_tools.deploy(save("helmets", "Mul", 2), **QUICK)


def test_another_project_s_model_needs_a_name(first):
    assert first.shipment.replaces == ()
    bundle = host_tools.build(save("defects", "Add", 7), "helmets/other.edge", **QUICK).path
    assert b"defects" not in zipfile.ZipFile(bundle).read("manifest.json")
    with pytest.raises(InputError, match=rf"{first.version} \(from .*helmets\).*--name best"):
        host_tools.deploy(bundle)
    assert answer() == 2
    done = edge("deploy", bundle, "--name", "best")
    assert f"This replaces 'best' {first.version}" in done.stderr
    assert f"It replaced 'best' {first.version}" in done.stdout
    assert answer() == 8


@pytest.mark.full
def test_the_same_folder_or_the_same_graph_is_the_same_model(first):
    [replaced] = host_tools.deploy(save("run-2", "Mul", 3), **QUICK).shipment.replaces
    assert (replaced.version, replaced.devices, answer()) == (first.version, ("local",), 3)
    host_tools.deploy(save("run-2", "Add", 3), **QUICK)
    with pytest.raises(InputError, match="another folder and another graph"):
        host_tools.deploy(save("defects", "Sub", 7), **QUICK)
    assert answer() == 4
    host_tools.remove("best")
    assert host_tools.deploy("defects/best.onnx", **QUICK).shipment.replaces == ()
    assert answer() == -6
