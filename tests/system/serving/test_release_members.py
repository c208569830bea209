"""A release's members, wherever a person or a client sees them."""

import json

import pytest

import host_tools
import sdk
from sdk.errors import InputError
from tests.bundles import X
from tests.processes import edge_agent, eventually, free_port
from tests.release_bundles import make_release
from tests.system.rig import deploy, model_status, scaler_bundle
from tests.system.serving.test_http import CALL, fetch, wait_until_serving
from tests.tools import edge

OCR = "/v2/models/ocr"


def release(folder, detect, rec, letters=b"abc"):
    """A member may be named like one of the server's own paths."""
    members = {"detect": detect, "rec": rec}
    return scaler_bundle(folder, members, make=make_release, files={"my dict.txt": letters})


def test_http_holds_a_version_and_each_member_has_its_own_status(rig, monkeypatch):
    port = free_port()
    agent = rig.device(http=f"127.0.0.1:{port}")
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    wait_until_serving(agent, port)

    def answers(version=None):
        held = f"/versions/{version}" if version else ""
        calls = [fetch(port, f"{OCR}/{it}{held}/infer", CALL)[1] for it in ("detect", "rec")]
        factors = [each["outputs"][0]["data"][0] for each in calls]
        return *factors, fetch(port, f"{OCR}{held}/files/my%20dict.txt")[1]

    deploy(release(rig.folder, 2, 3))
    described = fetch(port, OCR)[1]
    [first] = described["versions"]
    assert described["members"] == ["ocr/detect", "ocr/rec"]
    assert described["files"] == ["my dict.txt"]
    assert [each["name"] for each in fetch(port, "/v2/models")[1]["models"]] == described["members"]
    member = fetch(port, f"{OCR}/detect")[1]
    assert (member["name"], member["versions"]) == ("ocr/detect", [first])
    assert member["inputs"][0]["name"] == "x"
    for path, body, words in (
        (f"{OCR}/infer", CALL, "Name one: ocr/detect, ocr/rec"),
        (f"{OCR}/rek/infer", CALL, "Did you mean 'rec'"),
        (f"{OCR}/files/dict.txt", None, "Did you mean 'my dict.txt'"),
        (f"{OCR}/files/%2E%2E", None, "no side file"),
        (f"{OCR}/rec/versions/00000000/infer", CALL, f"has version {first}"),
    ):
        status, answer = fetch(port, path, body)
        assert (status, words in answer["error"]) == (404, True), answer

    deploy(release(rig.folder, 2, 5, b"xyz"))
    second = model_status().version
    assert answers(second) == answers() == (2, 5, b"xyz")
    assert answers(first) == (2, 3, b"abc")

    app = sdk.load("ocr/rec")
    for _ in range(1000):
        app.infer(X)
    # The HTTP server counts its two calls in its own time.
    rec = eventually(lambda: (it := model_status().members[1]).figures.calls == 1002 and it)
    whole = model_status()
    assert (rec.model, rec.version, rec.selected.variant) == ("ocr/rec", second, "onnx-fp32")
    assert whole.figures.calls == sum(each.figures.calls for each in whole.members)
    assert whole.members[0].figures.calls < 10
    rows = [line.split() for line in edge("status").stdout.splitlines()]
    assert ["cam-1", "online", "ocr/rec", second, "onnx-fp32"] in [row[:5] for row in rows]
    on_device = edge_agent("status", "--json", "--config", agent.config_path).stdout
    members = json.loads(on_device)["models"][0]["members"]
    assert [each["selected"]["variant"] for each in members] == ["onnx-fp32"] * 2
    series = f'edgeship_model_calls_total{{model="ocr/rec",version="{second}"}} {rec.figures.calls}'
    assert series in fetch(port, "/metrics")[1].decode()

    assert host_tools.rollback("ocr").succeeded
    assert fetch(port, f"{OCR}/rec/versions/{second}/infer", CALL)[0] == 404
    assert answers() == (2, 3, b"abc")


def test_inspect_outlines_a_release_and_looks_into_one_member(tmp_path):
    bundle = release(tmp_path, 2, 3)
    outline = host_tools.inspect(bundle, target="coral")
    assert [each.model for each in outline.members] == ["ocr/detect", "ocr/rec"]
    assert [(each.name, each.size) for each in outline.files] == [("my dict.txt", 3)]
    assert all(each.on_target.obstacles for each in outline.members)
    rec = host_tools.inspect(bundle, member="rec")
    assert (rec.model, rec.version) == ("ocr/rec", outline.version)
    assert [row.operator for row in rec.contents.operators] == ["Mul"]
    for options, words in (({"nodes": True}, "with --member"), ({"member": "rek"}, "mean 'rec'")):
        with pytest.raises(InputError, match=words):
            host_tools.inspect(bundle, **options)


@pytest.mark.full
def test_bench_times_each_member_or_one(rig, agent):
    def timed(model, **options):
        result = host_tools.bench(model, seconds=0.01, **options)
        assert result.succeeded, result
        return [run.model for run in result.runs]

    bundle, there = release(rig.folder, 2, 3), {"devices": ["cam-1"]}
    assert timed(bundle) == [f"{bundle.name}/detect", f"{bundle.name}/rec"]
    assert timed(bundle, member="rec", **there) == [f"{bundle.name}/rec"]
    deploy(bundle)
    assert timed("ocr", **there) == ["ocr/detect", "ocr/rec"]
    assert timed("ocr/rec", shapes={"x": (2, 4)}, **there) == ["ocr/rec"]
    assert [len(host_tools.bench_history(name).runs) for name in ("ocr", "ocr/rec")] == [3, 2]
    for model, options, words in (
        ("ocr/rek", there, "Did you mean 'rec'"),
        ("ocr", {"shapes": {"x": (2, 4)}, **there}, "Choose one with --member"),
        (bundle, {"member": "rek"}, "Did you mean 'rec'"),
    ):
        with pytest.raises(InputError, match=words):
            host_tools.bench(model, **options)
