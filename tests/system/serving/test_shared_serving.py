"""Shared serving where it is the only way: in a container, and on the Edge TPU double."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.bundles import X
from tests.doubles import coral
from tests.doubles.coral import compiler
from tests.host_tools.converters.tflite_models import tensor, write_tflite
from tests.processes import eventually
from tests.serving import serving, workers
from tests.system.rig import deploy
from tests.tools import ROOT, missing, program

APP = """
import sys, numpy as np, sdk
for line in sys.stdin:
    model = globals().get("model") or sdk.load(sys.argv[1])
    try:
        answer = model.infer(np.float32([[1, 2, 3, 4]]))[0, 0]
    except sdk.EdgeError as error:
        answer = type(error).__name__
    print(answer, model.shared, model.provider, model.fallback, flush=True)
"""


class App(subprocess.Popen):
    def __init__(self, *command, name="scaler", **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([*command, "-c", APP, name], **pipes, **options)

    def ask(self):
        print(file=self.stdin, flush=True)
        return self.stdout.readline().strip() or pytest.fail("the app ended")


def packages_alone(folder, *names):
    folder.mkdir()
    for name in names:
        package = Path(importlib.util.find_spec(name).origin).parent
        for path in (package, package.with_suffix(".libs")):
            if path.exists():
                (folder / path.name).symlink_to(path)
    return folder


def test_an_app_in_its_own_namespaces_with_no_runtime_across_agent_restarts(rig, agent, tmp_path):
    unshare = [program("unshare"), "--map-root-user", "--mount", "--pid", "--ipc", "--net"]
    unshare += ["--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"]).returncode:
        missing("the right to make user namespaces")
    deploy(rig.bundle(2))
    site = packages_alone(tmp_path / "site", "numpy", "msgspec", "sdk")
    (tmp_path / "mounted").mkdir()
    mounts = (
        'mount --bind "$0" "$EDGE_STORE" && mount -o remount,bind,ro "$EDGE_STORE" && '
        'mount -t tmpfs none "$0" && mount -t tmpfs none /dev/shm && exec "$@"'
    )
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": site, "EDGE_STORE": tmp_path / "mounted"}
    command = [*unshare, "sh", "-c", mounts, agent.store.root, sys.executable, "-S"]
    with App(*command, env=env, cwd=site) as app:
        assert app.ask() == "2.0 True cpu None"
        for end in (agent.stop, agent.kill):
            end()
            agent.start()
            eventually(lambda: (said := app.ask()).startswith("2.0") or "NoAgent" not in said)
            assert app.ask() == "2.0 True cpu None"
        deploy(rig.bundle(3))
        eventually(lambda: app.ask() == "3.0 True cpu None")


def on_edge_tpu(rig, doubling):
    """A bundle of `2 * x` or of `x`, which runs on the Edge TPU alone."""
    x, y = (tensor(name, (1, 4), "float32") for name in "xy")
    path = write_tflite(rig.folder / "model", "RELU", [x], y)
    if doubling:
        path = write_tflite(
            path, "ADD", [x, tensor("c", (1, 4), "float32", values=X)], y, options="AddOptions"
        )
    variants = {"edgetpu-int8": compiler.compiled(path.read_bytes(), mapped=1)}
    return rig.bundle(1 + doubling, variants=variants)


def test_apps_share_an_edge_tpu_and_it_is_updated_under_them(rig, tmp_path):
    board = coral.environment(tmp_path)
    agent = rig.device(env=board)
    env = {**os.environ, **board, "EDGE_STORE": agent.config.store}
    for name in ("scaler", "other"):
        assert deploy(on_edge_tpu(rig, False), name=name).state == "active"

    agent.stop()
    with App(sys.executable, env=env, cwd=ROOT) as app:
        assert app.ask() == "1.0 False edgetpu None"
        serving(agent)
        eventually(lambda: app.ask() == "1.0 True edgetpu None")
        with App(sys.executable, name="other", env=env, cwd=ROOT) as other:
            assert other.ask() == "1.0 True edgetpu None"
            assert len(workers(agent.process.pid)) == 1
            with ThreadPoolExecutor() as pool:
                update = pool.submit(deploy, on_edge_tpu(rig, True))
                heard = set()
                eventually(lambda: heard.add(app.ask()) or update.done())
            assert update.result().state == "active"
            eventually(lambda: heard.add(app.ask()) or "2.0 True edgetpu None" in heard)
            assert heard == {"1.0 True edgetpu None", "2.0 True edgetpu None"}
            assert other.ask() == "1.0 True edgetpu None"
