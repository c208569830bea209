"""`logs` and `follow_logs`: the log of a device's agent."""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from host_tools.base.times import parse_time
from host_tools.connection.routes import connect
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import select_devices
from sdk.base.paths import local_store
from sdk.base.progress import Progress, ignore_progress
from sdk.errors import EdgeError, InputError, LinkError
from sdk.protocol.requests import LogsRequest
from sdk.store.log import LogPage, read_log
from sdk.store.reader import Store

_DEFAULT_LINES = 100
# The link may be metered, so a quiet log is asked for less and less often.
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 2, 15
# A device keeps about 16 pages.
_MOST_PAGES = 64


@dataclass(frozen=True)
class Logs:
    device: str
    lines: tuple[str, ...]
    # Why lines that come before these may be missing.
    note: str | None = None


class _Log(NamedTuple):
    device: str
    ask: Callable[[LogsRequest], LogPage | tuple[str, ...]]
    pause: Callable[[float], object]
    upgrade_command: str = ""

    def read(self, request: LogsRequest, *, must_page: bool) -> tuple[Logs, LogsRequest]:
        """Return the lines up to the log's end, and the request for those that follow."""
        lines, note = list[str](), None
        for _ in range(_MOST_PAGES):
            page = self.ask(request)
            if not isinstance(page, LogPage):
                if must_page:
                    raise EdgeError(
                        f"The agent of '{self.device}' is too old for --since and --follow. Leave "
                        f"them out, or run `{self.upgrade_command}`."
                    )
                page = LogPage(page)
            lines += page.lines
            if page.gap:
                note = "The device keeps only the end of its log, so earlier lines may be gone."
            request = LogsRequest(sys.maxsize, paged=True, after=page.end)
            if not page.more:
                break
        return Logs(self.device, tuple(lines), note), request


def logs(
    device: str,
    *,
    lines: int | None = None,
    since: str | datetime | None = None,
    progress: Progress = ignore_progress,
) -> Logs:
    """Fetch the end of the log of a device's agent.

    `since` is a time, or text such as "2h". `lines` limits the result to that many of the last
    lines, and is 100 unless `since` is given.
    """
    request = _request(lines, since)
    with _opened(device, progress) as log:
        return log.read(request(), must_page=since is not None)[0]


def follow_logs(
    device: str,
    *,
    lines: int | None = None,
    since: str | datetime | None = None,
    progress: Progress = ignore_progress,
) -> Generator[Logs, None, None]:
    """Yield what `logs` would return, and then new lines as they come, until you stop iterating.

    If the device stops answering, a result with a note says so, and the log goes on from the same
    line once the device is back.
    """
    first = _request(lines, since)
    with _opened(device, progress) as log:
        found, request = log.read(first(), must_page=True)
        yield found
        is_away, news_at = False, time.monotonic()
        while True:
            quiet = time.monotonic() - news_at
            log.pause(min(max(_POLL_SECONDS, quiet / 30), _SLOWEST_POLL_SECONDS))
            try:
                found, request = log.read(request, must_page=True)
            except LinkError:
                if not is_away:
                    yield Logs(device, (), f"'{device}' does not answer. Waiting for it.")
                is_away = True
                continue
            is_away = False
            if found.lines or found.note:
                news_at = time.monotonic()
                yield found


def _request(lines: int | None, since: str | datetime | None) -> Callable[[], LogsRequest]:
    """The device gets an age, because its clock may be wrong. So it is worked out last."""
    if lines is not None and lines < 1:
        raise InputError(f"--lines is {lines}. Give 1 or more.")
    if since is None:
        return partial(LogsRequest, min(lines or _DEFAULT_LINES, sys.maxsize), paged=True)
    start, most = parse_time(since, "--since").timestamp(), min(lines or sys.maxsize, sys.maxsize)
    return lambda: LogsRequest(most, paged=True, seconds=time.time() - start)


@contextmanager
def _opened(name: str, progress: Progress) -> Iterator[_Log]:
    fleet = Fleet.open()
    [device] = select_devices(fleet, [name], None, {})
    if device.is_local:  # A session would keep every other command from this computer's device.
        folder = Store(local_store()).agent
        yield _Log(name, lambda it: read_log(folder, it.lines, it.seconds, it.after), time.sleep)
        return
    with connect(fleet, [device], progress) as session:
        progress("")
        peer = session.peers[device.name]
        ask, pause = partial(session.ask, peer), partial(session.wait, lambda: False)
        yield _Log(name, ask, pause, peer.upgrade_command)
