"""Runs as root inside the virtual machine, and prints a line for each thing that holds."""

import grp
import json
import os
import re
import site
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

SERVICE = "edgeship-agent"
PYTHON = "/opt/edgeship/current/bin/python"
APP = "import sdk, numpy; print(sdk.load('scaler'{}).infer(numpy.ones((1, 4), 'f'))[0, 0])"
# It keeps an input, and then calls the model until it is stopped.
KEEPING_APP = """\
import time, numpy, sdk
model, x = sdk.load("scaler"), numpy.ones((1, 4), "f")
model.keep(x, reason="operator corrected it")
while True:
    model.infer(x)
    time.sleep(0.5)
"""
CONFIG, CAPTURES = Path("/etc/edgeship/agent.toml"), Path("/var/lib/edgeship/store-captures")
# Runs inside the unit's own sandbox, before the agent.
SANDBOX = """\
[Service]
WatchdogSec=20
MemoryMax=400M
ExecStartPre=/bin/sh -c ': >/dev/gpu && : >/dev/apex_0 && ! touch /srv/open/x && ! ls /home/app'
"""
# A runtime whose driver would start anywhere but in the unit's sandbox.
RUNTIME = """\
import os, re
found = re.findall(r"(?:NoNewPrivs|Seccomp):\\s+(\\d)", open("/proc/self/status").read())
raise ImportError(f"confined {found}, may write {os.access('/srv/open', os.W_OK)}")
"""
DEEP = """\
from agent.service import layout, sandbox
command = "/opt/edgeship/current/bin/edge-agent doctor --deep"
print(*sandbox.run_sandboxed(layout.UNIT.read_text(), command, 900))
"""


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == status, (command, result.stdout, result.stderr)
    return (result.stdout + result.stderr * bool(status)).strip()


def show(name):
    return run("systemctl", "show", "--value", "--property", name, SERVICE)


def wait_for(condition, what):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(2)


def wait_for_new_agent(old):
    wait_for(lambda: show("MainPID") != old and show("ActiveState") == "active", "a restart")


def has_idle_thread(group):
    for thread in Path(f"/sys/fs/cgroup{group}/cgroup.threads").read_text().split():
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(int(thread)) == os.SCHED_IDLE:
                return True
    return False


def holds(what):
    print(f"HOLDS {what}")


def main():
    [wheel] = Path().glob("*.whl")
    install = ("agent/service", "--config", "cam-1.toml", "--target", "coral")
    Path("/etc/pip.conf").write_text("[global]\nno-index = true\n")
    run("useradd", "--create-home", "--user-group", "app")
    Path("/srv/open").mkdir(parents=True)
    Path("/srv/open").chmod(0o777)
    runtime = Path(site.getsitepackages()[0], "tensorrt.py")
    runtime.write_text(RUNTIME)
    answer = json.loads(run(sys.executable, f"{wheel}/{install[0]}", *install[1:], "--json"))
    assert (answer["name"], answer["upgraded"]) == ("cam-1", False)
    assert (show("ActiveState"), show("Type")) == ("active", "notify")
    assert show("StatusText")
    assert Path("/proc", show("MainPID")).owner() == "edgeship"
    assert run("systemctl", "is-enabled", SERVICE) == "enabled"
    assert "runs as 'cam-1'" in run("journalctl", "--unit", SERVICE)
    holds("installed")

    assert "confined ['1', '2'], may write False" in str(answer["doctor"]["capabilities"]), answer
    assert not [*Path("/run/systemd/system").glob("edge*"), *Path("/run").glob("edgeship-*/output")]
    runtime.unlink()
    holds("the installer tries the runtimes inside the sandbox")

    said = run(PYTHON, "-c", DEEP)
    assert re.search(r"checks of onnxruntime on cpu +\d+ passed", said), said
    assert "failed" not in said, said
    holds("the hardware checks pass inside the sandbox")

    agent = show("MainPID")
    loaded = run("edge-agent", "load", "scaler.edge", "--config", "/etc/edgeship/agent.toml")
    assert "serves as onnx-fp32" in loaded
    assert "is active" in run("journalctl", "--unit", SERVICE)  # So it raced in the sandbox.
    outsider = {"user": "app", "group": "app", "extra_groups": [], "cwd": "/"}
    member = {**outsider, "extra_groups": ["edgeship"]}
    assert run(PYTHON, "-c", APP.format(""), **outsider) == "2.0"
    assert "denied" in run("cat", "/etc/edgeship/agent.toml", status=1, **member)
    holds("apps read the store, and not the config")

    # Nodes of a device that no sandbox allows by default, in the groups that boards use.
    for node, group in (("/dev/gpu", "video"), ("/dev/apex_0", "apex")):
        os.mknod(node, stat.S_IFCHR, Path("/dev/ttyS0").stat().st_rdev)
        os.chown(node, 0, grp.getgrnam(group).gr_gid)
        Path(node).chmod(0o660)
    Path("/home/app").chmod(0o755)
    Path(f"/etc/systemd/system/{SERVICE}.service.d").mkdir()
    Path(f"/etc/systemd/system/{SERVICE}.service.d/check.conf").write_text(SANDBOX)
    # So the evaluator gets sampled calls of any model.
    CONFIG.write_text(CONFIG.read_text().replace("# capture = false", "capture = true"))
    assert "\ncapture = true" in CONFIG.read_text()
    run("systemctl", "daemon-reload")
    os.kill(int(agent), 9)
    wait_for_new_agent(agent)
    holds("restarted, in a sandbox that reaches accelerators")

    agent = show("MainPID")
    assert run(PYTHON, "-c", APP.format(", shared=True"), **member) == "2.0"
    holds("shared serving")

    # The agent's writer reads the app's memory through the supervisor's /proc/PID/fd.
    group = show("ControlGroup")
    app = subprocess.Popen([PYTHON, "-c", KEEPING_APP], **member)
    try:
        wait_for(lambda: list(CAPTURES.glob("*+kept+scaler+*.capture")), "the kept input")
        kept = next(CAPTURES.glob("*+kept+scaler+*.capture"))
        assert b"operator corrected it" in kept.read_bytes()
        for path, mode in ((CAPTURES, 0o700), (kept, 0o600)):
            assert (path.owner(), stat.S_IMODE(path.stat().st_mode)) == ("edgeship", mode), path
        assert "denied" in run("ls", CAPTURES, status=2, **member)
        holds("another user's app keeps an input, which only the agent reads")
        wait_for(lambda: has_idle_thread(group), "an evaluator under SCHED_IDLE")
        holds("the evaluator yields to apps")
    finally:
        app.kill()
        app.wait()

    join = f"echo 0 >/sys/fs/cgroup{show('ControlGroup')}/cgroup.procs"
    hog = f"{join}; echo 1000 >/proc/self/oom_score_adj; exec python3 -c 'b\"x\" * (900 << 20)'"
    run("sh", "-c", hog, status=-9)
    time.sleep(30)  # Longer than the watchdog allows, too.
    assert (show("MainPID"), show("ActiveState")) == (agent, "active")
    holds("outlives a child that is killed for memory")

    os.kill(int(agent), 19)
    wait_for_new_agent(agent)
    assert "Watchdog timeout" in run("journalctl", "--unit", SERVICE)
    holds("watchdog")

    before = Path("/opt/edgeship/current").resolve()
    said = run(sys.executable, f"broken/{wheel}/{install[0]}", *install[1:], status=1)
    assert "broken on purpose" in said, said
    assert "The earlier agent is running again" in said, said
    assert list(Path("/opt/edgeship/environments").iterdir()) == [before]
    assert show("ActiveState") == "active"
    holds("a failed upgrade is undone")

    run("edge-agent", "uninstall", "--purge")
    assert show("LoadState") == "not-found"
    assert not [*Path("/").glob("*/edgeship"), *Path("/var/lib").glob("edgeship")]
    assert "edgeship" not in Path("/etc/passwd").read_text() + Path("/etc/group").read_text()
    holds("uninstalled")


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        subprocess.run(["journalctl", "--no-pager", "-n", "40", "-u", SERVICE], check=False)
        raise
