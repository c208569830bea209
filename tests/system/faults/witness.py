"""Runs the app, and judges every answer that it gets against what was ordered."""

import json
import os
import subprocess
from collections import Counter

from sdk.base.process import python_command
from tests.processes import eventually
from tests.system.faults.app import MEMBERS, Sighting
from tests.system.faults.work import Version


class Witness:
    def __init__(self, folder, store):
        self.counts = Counter()
        self._output, self._log = folder / "app.out", folder / "app.log"
        self._output.touch()
        self._reader, self._unread = self._output.open(), ""
        self._environment = {**os.environ, "EDGE_STORE": str(store.root)}
        self._process, self._fresh_awaited = None, 0
        # By model: the versions that may still answer, oldest first, and the one that last did.
        self._for_fresh, self._for_running, self._running = {}, {}, {}

    def allow(self, model, version):
        """The version was ordered. Once an app has got it, the one before may not come back."""
        self._judge_all()
        for allowed in (self._for_fresh, self._for_running):
            allowed.setdefault(model, []).append(version)

    def start(self):
        with self._output.open("ab") as output, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                python_command("tests.system.faults.app"),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                env=self._environment,
                bufsize=0,
            )
        self._fresh_awaited = len(MEMBERS)
        self._wait_until(lambda: not self._fresh_awaited)

    def kill(self):
        self._judge_all()
        self._process.kill()
        self._process.communicate()
        self._process, self._running = None, {}
        self._judge_all()

    def load_afresh(self):
        self._judge_all()
        self._process.stdin.write(b"\n")
        self._fresh_awaited = len(MEMBERS)
        self._wait_until(lambda: not self._fresh_awaited)

    def wait_for(self, versions):
        """Wait until the app gets these versions, by model. A fresh load must then get them too."""
        self._wait_until(lambda: self._running == versions)
        self.load_afresh()

    def _wait_until(self, condition):
        eventually(lambda: self._judge_all() or condition())

    def _judge_all(self):
        *lines, self._unread = (self._unread + self._reader.read()).split("\n")
        for line in lines:
            self._judge(Sighting(*json.loads(line)))
        has_failed = self._process is not None and self._process.poll() is not None
        assert not has_failed, f"a call failed: {self._log.read_text()[-3000:]}"

    def _judge(self, seen):
        got = Version(seen.version, seen.factors)
        # A running app may be behind a fresh one for a moment, but not the other way round.
        bound = [self._for_fresh] if seen.is_fresh else [self._for_running, self._for_fresh]
        assert got in bound[0][seen.model], f"a wrong call: {seen}, and not {bound[0][seen.model]}"
        for allowed in (each[seen.model] for each in bound if got in each[seen.model]):
            del allowed[: allowed.index(got)]
        if seen.is_fresh:
            self._fresh_awaited -= 1
        else:
            self._running[seen.model] = got
        self.counts.update(seen.counts, **{"fresh loads": seen.is_fresh})
