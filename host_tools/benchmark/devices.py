"""Orders a benchmark from devices, which all work at once, and collects their timings."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from host_tools.connection.peer import Peer
from host_tools.connection.session import Session
from sdk.base.progress import Progress
from sdk.bench.results import BenchOutcome, BenchRequest, BenchSweep, Timing
from sdk.bundle.blob import Blob
from sdk.errors import EdgeError, LinkError
from sdk.limits import MAX_BENCH_TIMINGS

# Seconds allowed for each further try at one answer: a model's files may be ahead of it.
_PATIENCE = (10, 20, 40, 80)
_LEAST_PAUSE, _MOST_PAUSE = 0.1, 2.0


@dataclass
class Collected:
    peer: Peer
    order: BenchRequest
    last: BenchOutcome = field(default_factory=BenchOutcome)
    timings: list[Timing] = field(default_factory=list)
    silences: int = 0

    def ask(self, session: Session, timeout: float, *, cancel: bool = False) -> BenchOutcome:
        order = replace(self.order, received=len(self.timings), cancel=cancel)
        return session.ask(self.peer, order, timeout)


def collect(
    session: Session,
    model: str | None,
    sweep: BenchSweep,
    offers: Mapping[str, tuple[str, Blob]],
    progress: Progress,
) -> list[Collected]:
    """Time the deployed `model`, or else the version and catalog that `offers` has for each."""
    everyone = []
    for name, peer in session.peers.items():
        version, catalog = offers.get(name, (None, None))
        peer.offered.update(filter(None, [version]))
        order = BenchRequest(
            id=secrets.token_hex(8), model=model, sweep=sweep, version=version, catalog=catalog
        )
        everyone.append(Collected(peer, order))
    pause = 0.0
    try:
        while waiting := [each for each in everyone if not each.last.done]:
            session.wait(lambda: False, pause)
            pause = min(max(1.15 * pause, _LEAST_PAUSE), _MOST_PAUSE)
            # One silent device a round: the others give up if we keep them waiting for minutes.
            silent = [each for each in waiting if each.silences]
            for each in [each for each in waiting if not each.silences] + silent[:1]:
                _poll(session, each)
            progress(_doing(everyone))
    except KeyboardInterrupt:
        for each in everyone:
            with suppress(EdgeError):  # It stops anyway, once we have been silent for a while.
                each.ask(session, 1 / len(everyone), cancel=True)
        raise
    return everyone


def _poll(session: Session, each: Collected) -> None:
    try:
        each.last = each.ask(session, _PATIENCE[each.silences])
        each.silences = 0
        each.timings += each.last.timings
        if len(each.timings) > MAX_BENCH_TIMINGS:
            raise EdgeError(f"It sent over {MAX_BENCH_TIMINGS} timings. Ask for a smaller sweep.")
    except EdgeError as error:
        each.silences += 1
        was_online = isinstance(error, LinkError) and each.peer.hello is not None
        if not was_online or each.silences == len(_PATIENCE):
            each.last = replace(each.last, done=True, error=str(error))


def _doing(everyone: list[Collected]) -> str:
    busy = [each for each in everyone if not each.last.done]
    if not 1 <= len(busy) <= 3:
        return f"{len(everyone) - len(busy)} of {len(everyone)} devices are done"
    return "; ".join(f"{each.peer.device.name}: {each.last.activity or 'silent'}" for each in busy)
