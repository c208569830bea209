"""A state that a client feeds back over HTTP stays with the version that made it."""

import json
import sys

from tests.agent.serving.conftest import open_desk, store
from tests.bundles import X
from tests.processes import Process, eventually, free_port, is_listening
from tests.stateful import install_summing
from tests.system.serving.test_http import SERVER, fetch
from tests.tools import ROOT

__all__ = ["open_desk", "store"]
MODEL = "/v2/models/scaler"


def test_a_state_is_answered_by_its_version_or_refused(store, open_desk, tmp_path):
    def step(state, path=MODEL):
        inputs = [
            {"name": name, "datatype": "FP32", "shape": [1, 4], "data": data}
            for name, data in (("x", X.tolist()), ("sum", state))
        ]
        status, answer = fetch(port, f"{path}/infer", json.dumps({"inputs": inputs}))
        if status != 200:
            return status, answer["error"]
        return answer["outputs"][1]["data"], answer["model_version"]

    def becomes(version):
        eventually(lambda: fetch(port, MODEL)[1].get("versions") == [version])

    old, port, zeros = install_summing(store.root, 0.1), free_port(), [0] * 4
    open_desk()
    command = [sys.executable, "-c", SERVER, str(port), str(store.root), "10"]
    with Process(command, tmp_path / "server.log", {"PYTHONPATH": str(ROOT)}):
        eventually(lambda: is_listening(port))
        early, _ = step(zeros)
        becomes(new := install_summing(store.root, 10))
        late, version = step(zeros)
        assert [version, step(early)[1], step(late)[1]] == [new, old, new]
        status, error = step(early, f"{MODEL}/versions/{new}")
        assert (status, f"comes from {old}" in error) == (400, True)

        store.roll_back("scaler", store.pointer("scaler").active.version)
        becomes(old)
        status, error = step(late)
        assert (status, f"a state of {new}" in error) == (400, True)
        assert step(early)[1] == old
