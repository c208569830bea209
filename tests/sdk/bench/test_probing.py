"""The probe that the agent and `edge bench` share."""

from sdk.base.process import Child
from sdk.bench.probing import probe_backends
from sdk.runtimes.backends import find_backend


def test_a_runtime_that_crashes_its_probe_does_not_hide_the_next(tmp_path):
    (tmp_path / "ai_edge_litert.py").write_text("import os; os._exit(7)")
    backends = [find_backend("litert", "cpu"), *[find_backend("onnxruntime", "cpu")] * 2]
    crashed, working = probe_backends(backends, lambda: Child({"PYTHONPATH": str(tmp_path)}))
    assert not crashed.works
    assert crashed.reason == "trying it failed: it exited with status 7"
    assert (working.runtime, working.available) == ("onnxruntime", True)


def test_a_probe_that_is_killed_is_repeated():
    killed = Child()
    killed.kill()
    spawn = iter([lambda: killed, Child])
    [found] = probe_backends([find_backend("onnxruntime", "cpu")], lambda: next(spawn)())
    assert found.works
