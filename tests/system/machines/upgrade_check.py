"""Runs as root inside the virtual machine: follows an agent upgrade, and strikes at its stages."""

import fcntl
import json
import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

STAGES = (
    *("download", "unpacking", "checks", "switch"),
    *("launcher", "trial", "confirmation", "fall-back"),
)
STATE = Path("/var/lib/edgeship")
_GROUP = Path("/sys/fs/cgroup/system.slice/edgeship-agent.service")
_CALLS, _FAILURE = Path("/run/app/calls"), Path("/run/app/failure")
_PATIENCE_SECONDS = 800

_APP = f"""\
import itertools, pathlib, time, traceback
try:
    import numpy, sdk
    with open("{_CALLS}", "ab", buffering=0) as calls:
        for number in itertools.count():
            x = numpy.full((1, 4), number, "f")
            y = sdk.infer("scaler", x)
            assert (y == 2 * x).all(), (x, y)
            calls.write(b".")
            time.sleep(0.2)
except BaseException:
    pathlib.Path("{_FAILURE}").write_text(traceback.format_exc())
"""
_APP_UNIT = """\
[Service]
User=app
RuntimeDirectory=app
RuntimeDirectoryPreserve=yes
ExecStart=/usr/bin/python3 /opt/app/app.py
[Install]
WantedBy=multi-user.target
"""


def write_app():
    """An app that calls the model in its own process, from each boot on, and checks the answers."""
    Path("/opt/app/app.py").write_text(_APP)
    Path("/etc/systemd/system/app.service").write_text(_APP_UNIT)


def check_app(again=True):
    """Raise if a call has failed in this boot. With `again`, wait for one more right answer."""
    before, deadline = _size(_CALLS), time.monotonic() + _PATIENCE_SECONDS
    while again and _size(_CALLS) == before and not _size(_FAILURE):
        assert time.monotonic() < deadline, "the app has stopped calling"
        time.sleep(0.1)
    assert not _size(_FAILURE), _FAILURE.read_text()


def confinement():
    """What the kernel allows the running agent."""
    process = _agent()
    fields = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp", "Umask")
    lines = (process / "status").read_text().splitlines()
    status = dict(line.split(":\t", 1) for line in lines if line.startswith(fields))
    mounts = sorted(line.split()[4:6] for line in (process / "mountinfo").read_text().splitlines())
    return {**status, "mounts": mounts}


def sequence():
    """That of the last upgrade's entry."""
    return _assignment().get("entry", {}).get("sequence", 0)


def strike(after, aim, delay, fault):
    """Strike `delay` seconds into the stage `aim` of the upgrade whose entry follows `after`.

    Gives False, having done nothing, if that stage is over by then. For a "cut", it leaves the
    service frozen, so that the stage still holds when the power goes.
    """
    with _woken_by_the_record() as sleep:
        left_over = _traces()
        due, deadline = None, time.monotonic() + _PATIENCE_SECONDS
        while True:
            now, stage = time.monotonic(), _stage(after, left_over)
            assert now < deadline, f"the upgrade has not reached its {aim}"
            if stage == aim:
                due = due or now + delay
                if now >= due:
                    break
            elif stage == "over" or (stage and STAGES.index(stage) > STAGES.index(aim)):
                print(f"The {aim} is over before its fault is due.")
                return False
            sleep(0.03)
        if fault == "cut":
            (_GROUP / "cgroup.freeze").write_text("1")
        elif fault == "kill all":
            (_GROUP / "cgroup.kill").write_text("1")
        else:
            os.kill(int(_agent().name), signal.SIGKILL)
    print(f"Fault: {fault}, {delay:.2f} s into the {aim}.")
    # The app's verdict on this boot ends with the power, so it must have had its turn.
    check_app(again=fault == "cut")
    if fault == "cut":
        assert _assignment().get("state", "pending") == "pending"
    return True


@contextmanager
def _woken_by_the_record():
    """Yield a sleep that ends when the upgrade's record is replaced.

    This process then has the only processor, so it sees even a stage that lasts for one write.
    """
    signal.signal(signal.SIGIO, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    folder = os.open(_folder(), os.O_RDONLY)
    fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_RENAME | fcntl.DN_MULTISHOT)
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield lambda seconds: signal.sigtimedwait([signal.SIGIO], seconds)
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.close(folder)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])


def _stage(after, left_over):
    """One of `STAGES`, or "over". None is the time before and between them."""
    held = _assignment()
    if held.get("entry", {}).get("sequence", 0) <= after:
        return None
    if held.get("state", "pending") != "pending":
        return "over"
    if (process := _agent()) is None:
        return None
    command, version = (process / "cmdline").read_text(), held["entry"]["version"]
    record = _read(_folder() / "state.json")
    is_launcher = "agent.upgrades.launcher" in command
    if (record.get("confirmed") or {}).get("version") == version:
        return "confirmation"
    if (record.get("failure") or {}).get("version") == version:
        return "fall-back"
    if trial := record.get("trial"):
        if is_launcher:
            # The launcher that has just counted the third start still goes through with it.
            is_over = trial["starts"] >= 3 and _is_new(process)
            return "fall-back" if is_over else "launcher"
        return "trial" if version in command else "switch" if "agent.cli" in command else None
    fresh = {stage for stage, path, _ in _traces() - left_over if version in str(path)}
    return max(fresh, key=STAGES.index, default=None)


def _traces():
    """What the stages before the switch leave on the disk, where it outlasts a fault."""
    patterns = {
        "download": "store/partial/*/*",
        "unpacking": "upgrades/*/agents/*/site.tmp",
        "checks": "upgrades/*/agents/*/site",
    }
    return {
        (stage, path, path.stat().st_mtime_ns)
        for stage, pattern in patterns.items()
        for path in STATE.glob(pattern)
    }


def _agent():
    """The service's main process, which is the oldest, unless it is dying."""
    with suppress(OSError, ValueError):
        process = Path("/proc", min((_GROUP / "cgroup.procs").read_text().split(), key=int))
        status = (process / "status").read_text()
        is_dying = "ShdPnd:\t0000000000000100" in status or "VmSize" not in status
        if "PPid:\t1\n" in status and not is_dying:
            return process
    return None


def _is_new(process):
    """Whether it began after the record was last written."""
    began = int((process / "stat").read_text().split()[21]) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - began
    return age < time.time() - (_folder() / "state.json").stat().st_mtime


def _folder():
    return STATE / "upgrades" / Path("/opt/edgeship/current").readlink().name


def _assignment():
    return _read(STATE / "store/agent/ledger.json").get("assignments", {}).get("@agent", {})


def _read(path):
    return json.loads(path.read_bytes())


def _size(path):
    return path.stat().st_size if path.exists() else 0
