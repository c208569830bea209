"""The faults, and the way to make them land between any two of the agent's writes."""

import fcntl
import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from sdk.base.files import TEMPORARY_SUFFIX
from sdk.limits import KIB, MIB

# How many of each kind come in every twenty faults.
DECK = {
    "agent killed": 4,
    "children killed": 3,
    "power cut": 2,
    "link cut": 3,
    "broker killed": 1,
    "broker wiped": 2,
    "broker paused": 1,
    "disk full": 4,
}
KEEPALIVE_SECONDS = 5
# Roomy enough for the agent to cache optimised graphs. Memory is taken only for what is written.
DISK_BYTES, _FULL_DISK_BYTES = 512 * MIB, 24 * MIB
_LASTING_SECONDS = (0.1, 0.3, 0.5, 1, 2)
# Long enough for both ends to give a silent connection up.
_LONG_SILENCE_SECONDS, _LONG_SILENCE_SHARE = 2.2 * KEEPALIVE_SECONDS, 0.15


class Faults:
    """A fault of the link, the broker or the disk lasts a while, so others land on top of it."""

    def __init__(self, site, dice):
        self._site, self._dice = site, dice
        self._deck, self._lasting, self._may_kill_children = [], {}, True

    def strike(self):
        """Inject the next fault that is possible now, and return its kind. The agent is stopped."""
        while not (kind := next(filter(self._is_possible, self._deck), None)):
            self._deck += self._dice.sample(list(DECK), sum(DECK.values()), counts=DECK.values())
        self._deck.remove(kind)
        if heal := getattr(self, f"_{kind.replace(' ', '_')}")():
            seconds = self._dice.choice(_LASTING_SECONDS)
            if kind in ("link cut", "broker paused") and self._dice.random() < _LONG_SILENCE_SHARE:
                seconds = _LONG_SILENCE_SECONDS
            self._lasting[_part(kind)] = timer = threading.Timer(seconds, heal)
            timer.start()
        return kind

    @property
    def awaits_children(self):
        """Whether the next fault is for the agent's children, of which there are none just now."""
        is_next = self._deck[:1] == ["children killed"] and self._may_kill_children
        return is_next and not self._children()

    def wait_until_over(self):
        for timer in self._lasting.values():
            timer.join()
        self._may_kill_children = True

    def _is_possible(self, kind):
        if kind == "children killed":
            return self._may_kill_children and self._children()
        return not (timer := self._lasting.get(_part(kind))) or not timer.is_alive()

    def _children(self):
        children = psutil.Process(self._site.agent.process.pid).children(recursive=True)
        return [each for each in children if _is_running(each)]

    def _agent_killed(self):
        self._site.agent.kill()
        self._site.agent.start()
        self._may_kill_children = True

    def _children_killed(self):
        # A candidate that is killed twice is taken not to fit in memory, and loses the race.
        self._may_kill_children = False
        for child in self._children():
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def _power_cut(self):
        """Every process ends, and what was not flushed is damaged. The app is back first."""
        site, children = self._site, self._children()
        self._children_killed()
        site.agent.kill()
        site.app.kill()
        while any(map(_is_running, children)):
            time.sleep(0.005)
        for path in sorted(unflushed(site.agent.store)):
            size = path.stat().st_size
            os.truncate(path, self._dice.randint(0, size))
            if self._dice.random() < 0.5:  # The size reached the disk, and the data did not.
                os.truncate(path, size)
        site.app.start()
        site.agent.start()
        self._may_kill_children = True

    def _link_cut(self):
        self._site.wire.is_cut = True
        return lambda: setattr(self._site.wire, "is_cut", False)

    def _broker_killed(self):
        """It comes back with what it last saved, which may be an older entry or report."""
        self._site.mosquitto.kill()
        return self._site.mosquitto.start

    def _broker_wiped(self):
        start = self._broker_killed()
        (self._site.folder / "mosquitto.db").unlink(missing_ok=True)
        return start

    def _broker_paused(self):
        process = self._site.mosquitto.process
        process.send_signal(signal.SIGSTOP)
        return lambda: process.send_signal(signal.SIGCONT)

    def _disk_full(self):
        disk = self._site.disk
        _resize(disk, _FULL_DISK_BYTES)
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(_FULL_DISK_BYTES + 1))
        # With a little room, the first of two writes succeeds.
        room = self._dice.choice((0, 0, 4 * KIB, 16 * KIB))
        os.truncate(disk / "ballast", (disk / "ballast").stat().st_size - room)

        def free():
            (disk / "ballast").unlink()
            _resize(disk, DISK_BYTES)

        return free


def unflushed(store):
    """The downloads, the drafts of optimised graphs, and the files with temporary names."""
    patterns = ("partial/*/*", "cache/*/*.draft/*", f"**/.*{TEMPORARY_SUFFIX}")
    return {path for pattern in patterns for path in store.root.glob(pattern)}


@contextmanager
def stopped(agent, writes, seconds, is_over):
    """Stop the agent once it has made, renamed or deleted that many files, and run `seconds` more.

    A random time alone would hardly ever fall between two writes of one switch. So the kernel
    stops the agent at each of them, however busy the computer is.
    """
    store, process = agent.store, agent.process

    def wait_for_stop(give_up):
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG
        while not (change := os.waitid(os.P_PID, process.pid, flags)) and not give_up():
            time.sleep(0.005)
        assert not change or change.si_code == os.CLD_STOPPED, "the agent has ended by itself"
        return change

    folders = (store.models, store.shadows, store.versions, store.blobs.folder, store.files)
    events = fcntl.DN_CREATE | fcntl.DN_DELETE | fcntl.DN_MULTISHOT
    is_stopped = False
    try:
        with ExitStack() as watches:
            for folder in (*folders, store.partial, store.cache, store.agent):
                watches.callback(os.close, watch := os.open(folder, os.O_RDONLY))
                fcntl.fcntl(watch, fcntl.F_SETOWN, process.pid)
                fcntl.fcntl(watch, fcntl.F_SETSIG, signal.SIGSTOP)
                fcntl.fcntl(watch, fcntl.F_NOTIFY, events)
            for _ in range(writes):
                process.send_signal(signal.SIGCONT)
                is_stopped = wait_for_stop(is_over)
        if seconds or not is_stopped:
            process.send_signal(signal.SIGCONT)
            time.sleep(seconds)
            process.send_signal(signal.SIGSTOP)
            wait_for_stop(lambda: False)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def _part(kind):
    return kind.split()[0]


def _is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _resize(disk, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
