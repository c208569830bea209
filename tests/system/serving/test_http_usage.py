"""What the HTTP server tells the agent of the versions that it runs."""

import sys

from tests.agent.serving.conftest import open_desk, store
from tests.processes import Process, eventually, free_port, is_listening
from tests.release_bundles import install_release
from tests.system.serving.test_http import SERVER, fetch
from tests.tools import ROOT

__all__ = ["open_desk", "store"]


def test_a_version_that_lingers_for_clients_is_no_app_left_behind(store, open_desk, tmp_path):
    def running():
        return {each.version for each, _ in desk.in_use()}

    old, port, desk = install_release(store.root, {"det": 1, "rec": 1}), free_port(), open_desk()
    server = f"import sdk.limits; sdk.limits.HTTP_HOLD_SECONDS = 3600\n{SERVER}"
    command = [sys.executable, "-c", server, str(port), str(store.root), "10"]
    with Process(command, tmp_path / "server.log", {"PYTHONPATH": str(ROOT)}):
        eventually(lambda: is_listening(port))
        assert fetch(port, "/v2/models/ocr/rec")[0] == 200
        eventually(lambda: running() == {old})
        new = install_release(store.root, {"det": 2, "rec": 2})
        eventually(lambda: running() == {new})
        assert fetch(port, f"/v2/models/ocr/rec/versions/{old[:8]}")[0] == 200
