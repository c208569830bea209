"""Types the blocks of a page as its reader would: in order, in a scratch clone."""

import collections
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import typing
from pathlib import Path

from tests import pages
from tests.processes import eventually, free_port, is_listening
from tests.tools import ROOT, missing, program

_PORT = re.compile(r"(127\.0\.0\.1:|localhost:|--port )(\d{4,5})\b")
# One interpreter runs all the Python blocks of a page, as a notebook would.
_NOTEBOOK = """
def run_blocks():
    import json, os, sys, traceback
    requests, replies = open(os.dup(0)), open(os.dup(1), "w", buffering=1)
    for request in requests:
        code, environment, logs = json.loads(request)
        os.environ.update(environment)
        os.chdir(environment["PWD"])
        for number, log in enumerate(logs, 1):
            os.dup2(os.open(log, os.O_WRONLY), number)
        try:
            exec(code, globals())
            print("done", file=replies)
        except BaseException:
            traceback.print_exc()
            print("failed", file=replies)
run_blocks()
"""


class Typed(typing.NamedTuple):
    """A block, and what it has printed so far."""

    code: str
    logs: list[Path]

    @property
    def stdout(self):
        return self.logs[0].read_text("utf-8", "replace")

    @property
    def stderr(self):
        return self.logs[1].read_text("utf-8", "replace")


class Reader:
    """Shell variables, the folder and Python's names last from one block to the next.

    Each port on loopback becomes a free one, so that pages can run side by side.
    """

    def __init__(self, folder):
        self.clone = _make_clone(folder / "my clone")
        self.ports = collections.defaultdict(free_port)
        self._folder, self._count = folder, 0
        self._processes, self._notebook, self._awaited = [], None, set()
        self._environment = {
            **os.environ,
            "HOME": str(folder),
            "PATH": os.pathsep.join([f"{sys.prefix}/bin", os.environ["PATH"], "/usr/sbin"]),
            "PWD": str(self.clone),
            "PYTHONUNBUFFERED": "1",
        }

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self._processes):
            with process:
                if _signal_group(process, signal.SIGTERM):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(timeout=30)
                    _signal_group(process, signal.SIGKILL)

    def follow(self, page):
        return [self.run(block) for block in pages.blocks(page) if block.runs]

    def run(self, block):
        self._count += 1
        logs = [self._folder / f"block-{self._count}.{name}" for name in ("out", "err")]
        for log in logs:
            log.touch()
        code = _PORT.sub(lambda found: f"{found[1]}{self.ports[found[2]]}", block.code)
        if block.mark == "server":
            succeeded = self._serve(block.language, code, logs)
        elif block.language == "python":
            succeeded = self._run_python(code, logs)
        else:
            succeeded = self._run_shell(code, logs)
        typed = Typed(block.code, logs)
        assert succeeded, f"This block failed:\n{block.code}{typed.stdout}{typed.stderr}"
        assert "Traceback" not in typed.stderr, typed.stderr
        return typed

    def _run_shell(self, code, logs):
        saved = self._folder / "environment"
        script = f'{code}\nenv -0 > "$0"'
        if self._start([program("bash"), "-aec", script, saved], logs).wait():
            return False
        variables = saved.read_text("utf-8").split("\0")[:-1]
        self._environment = dict(variable.split("=", 1) for variable in variables)
        return True

    def _run_python(self, code, logs):
        if self._notebook is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._notebook = self._start([sys.executable, "-c", _NOTEBOOK], logs, **pipes)
        request = json.dumps([code, self._environment, list(map(str, logs))])
        print(request, file=self._notebook.stdin, flush=True)
        return self._notebook.stdout.readline() == "done\n"

    def _serve(self, language, code, logs):
        """A server is ready once it has printed, and listens on the ports that are new to it."""
        # With a trap, bash outlasts its command, so that stopping bash waits for the server.
        shell = [program("bash"), "-ec", f"trap : TERM\n{code}"]
        server = self._start(shell if language == "sh" else [sys.executable, "-c", code], logs)
        ports = set(self.ports.values()) - self._awaited
        self._awaited |= ports

        def is_ready():
            return any(log.stat().st_size for log in logs) and all(map(is_listening, ports))

        eventually(lambda: server.poll() is not None or is_ready())
        return server.poll() is None

    def _start(self, command, logs, **pipes):
        with logs[0].open("ab") as stdout, logs[1].open("ab") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **pipes}
            place = {"cwd": self._environment["PWD"], "env": self._environment}
            process = subprocess.Popen(command, text=True, process_group=0, **place, **streams)
        self._processes.append(process)
        return process


def _signal_group(process, how):
    try:
        os.killpg(process.pid, how)
    except ProcessLookupError:
        return False
    return True


def _make_clone(clone):
    """As much of a clone as the manual uses, in which the installing is already done."""
    if not Path(sys.prefix, "bin/edge").exists():
        missing("an environment with edgeship")
    shutil.copytree(ROOT / "examples", clone / "examples")
    (clone / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/edge", clone / "scripts")
    (clone / "scripts/environment").symlink_to(program("true"))
    (clone / ".venv").symlink_to(sys.prefix)
    return clone
