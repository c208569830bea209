"""What a race leaves on the device: its limit on threads, and the winner's optimised graph."""

from pathlib import Path

import onnx
import pytest

import host_tools
import sdk
from agent.serving.loaded_models import LoadedModel
from sdk.hardware.cpus import allowed_cpus
from sdk.ipc.messages import Open, Subject
from sdk.store.reader import Store
from tests.bundles import X
from tests.processes import eventually
from tests.system.rig import deploy

# It doubles x. Loading it is slow until its constants have been folded.
SLOW_TO_LOAD = """<ir_version: 8, opset_import: ["" : 13]>
g (float[N,4] x) => (float[N,4] y) <int64[2] size = {2048, 2048}, float scale = {1024}> {
    ones = ConstantOfShape<value = float[1] {1}>(size)  sums = MatMul(ones, ones)
    most = ReduceMax<keepdims = 0>(sums)  two = Div(most, scale)  y = Mul(x, two) }"""


@pytest.mark.skipif(allowed_cpus() < 2, reason="there is only one number of threads")
def test_max_threads_holds_for_the_race_the_app_and_the_agent(rig, agent):
    bundle = rig.bundle(2)
    limited = deploy(bundle, max_threads=1)
    assert [each.threads for each in limited.candidates] == [1] and limited.selected.cpu_ms > 0
    store = Store(Path(agent.config.store))
    subject = Subject("scaler", store.pointer("scaler").active.version)
    loaded = LoadedModel(store, Open(subject, "onnx-fp32", "onnxruntime", "cpu", 1))
    assert [loaded.slots.acquire(blocking=False) for _ in range(2)] == [True, False]
    loaded.close()

    assert allowed_cpus() in [each.threads for each in deploy(bundle).candidates]


def test_the_optimised_graph_is_kept_mended_and_cleared_out(rig, agent):
    model = onnx.parser.parse_model(SLOW_TO_LOAD).SerializeToString()
    deploy(rig.bundle(2, variants={"onnx-fp32": model}), max_threads=1)
    [graph] = Path(agent.config.store).glob("cache/*/kept-onnxruntime-fp32/graph")
    assert sdk.load("scaler", follow=False).fallback is None

    agent.stop()
    graph.write_bytes(graph.read_bytes()[:-1])
    app = sdk.load("scaler")
    assert app.infer(X)[0, 0] == 2 and "optimised graph is damaged" in app.fallback
    agent.start().wait_until_connected(2)
    eventually(lambda: app.fallback is None)
    assert graph.exists()

    app = None  # It would hold on to its version.
    host_tools.remove("scaler", devices=["cam-1"])
    eventually(lambda: not graph.exists())
