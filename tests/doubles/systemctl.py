#!/usr/bin/python3 -IS
"""Stands in for systemctl and journalctl where systemd cannot be the first process.

It runs the unit's ExecStart as its User and waits for READY=1. It applies no sandbox and restarts
nothing: the virtual machine's test covers those.
"""

import os
import pwd
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

UNIT = Path("/etc/systemd/system/edgeship-agent.service")
PID, LOG, NOTIFY = (Path(f"/run/agent.{kind}") for kind in ("pid", "log", "notify"))


def main_pid():
    try:
        pid = int(PID.read_text())
        return 0 if "zombie" in Path(f"/proc/{pid}/status").read_text() else pid
    except OSError:
        return 0


def stop():
    if main_pid():
        os.kill(main_pid(), 15)
    while main_pid():
        time.sleep(0.05)


def runner_config(unit):
    settings = dict(re.findall(r"(?m)^(\w+)=(.*)$", unit.read_text()))
    user = pwd.getpwnam(settings["User"])
    streams = [settings.get(name, f"file:{LOG}") for name in ("StandardOutput", "StandardError")]
    output, errors = (Path(stream.removeprefix("file:")) for stream in streams)
    with output.open("ab") as stdout, errors.open("ab") as stderr:
        return subprocess.Popen(
            settings["ExecStart"].split(),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            cwd="/",
            env={"NOTIFY_SOCKET": str(NOTIFY), "HOME": user.pw_dir, "PATH": "/usr/bin:/bin"},
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            start_new_session=True,
        )


def start():
    NOTIFY.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(str(NOTIFY))
        NOTIFY.chmod(0o666)
        notices.settimeout(0.2)
        agent = runner_config(UNIT)
        PID.write_text(str(agent.pid))
        while agent.poll() is None:
            try:
                if notices.recv(100) == b"READY=1":
                    return
            except socket.timeout:
                continue
    sys.exit(1)


if __name__ == "__main__":
    if sys.argv[0].endswith("journalctl"):
        print(LOG.read_text()[-1000:])
    elif sys.argv[-1].endswith("-trial.service"):  # The installer's, which runs once.
        if sys.argv[1] == "start":
            runner_config(Path("/run/systemd/system", sys.argv[-1])).wait()
    elif sys.argv[1] == "show":
        print(f"ActiveState={'active' if main_pid() else 'failed'}\nMainPID={main_pid()}")
    elif sys.argv[1] in ("stop", "disable", "restart"):
        stop()
        if sys.argv[1] == "restart":
            start()
    else:
        assert sys.argv[1] in ("daemon-reload", "enable"), sys.argv
