"""`hub`: follows the whole fleet until it is told to stop."""

import logging
import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from host_tools.artifacts.retention import Needs
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import all_devices, removed_devices
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet, log_refusal
from host_tools.fleet.order_store import ordered_models
from host_tools.fleet.sync import FleetSync
from host_tools.hub.archive import Archive
from host_tools.hub.broker.access import Rules, access_rules
from host_tools.hub.broker.supervisor import BrokerSupervisor
from host_tools.hub.config import HubConfig, read_hub_config
from host_tools.hub.data import open_data
from host_tools.hub.history import HistoryServer
from host_tools.hub.intake import Intake
from host_tools.hub.sightings import Sightings
from host_tools.hub.storage import HubStorage
from host_tools.retention.needs import needs_of
from sdk.errors import TrustError
from sdk.protocol.records import JOIN
from sdk.protocol.topics import Topics

log = logging.getLogger("edgeship")

_SURVEY_SECONDS = 1
_TIDY_SECONDS = 3600
_RESTORE_SECONDS = 20
_REFUSALS_A_MINUTE = 60


@dataclass(frozen=True)
class HubRun:
    fleet: str
    data: Path


def run_hub(
    config: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    stop: threading.Event | None = None,
) -> HubRun:
    """Run the hub with the `config` that `init_hub` wrote, until the event `stop` is set.

    The hub keeps its state in the folder `data`, which by default is `hub-data` beside the config.
    """
    path = Path(config).absolute()
    settings = read_hub_config(path)
    folder = Path(data).absolute() if data is not None else path.with_name("hub-data")
    with open_data(folder, settings) as fleet, ExitStack() as stack:
        log.addFilter(limit := _RefusalLimit())
        stack.callback(log.removeFilter, limit)
        _Hub(settings, fleet, stack).run(stop or threading.Event())
    log.info("The hub has stopped.")
    return HubRun(settings.fleet, folder)


class _RefusalLimit(logging.Filter):
    """Limits logged refusals, so that a device that sends junk cannot fill the server's disk."""

    def __init__(self) -> None:
        super().__init__()
        self._times: deque[float] = deque(maxlen=_REFUSALS_A_MINUTE)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.funcName != log_refusal.__name__:
            return True
        now = time.monotonic()
        if len(self._times) == _REFUSALS_A_MINUTE and now - self._times[0] < 60:
            return False
        self._times.append(now)
        return True


class _Hub:
    """The constructor starts the hub's parts, and `stack` stops them, the broker last."""

    def __init__(self, config: HubConfig, fleet: Fleet, stack: ExitStack) -> None:
        self._config, self._fleet, self._broker = config, fleet, config.own_broker()
        self._devices = all_devices(fleet)
        self._supervisor: BrokerSupervisor | None = None
        # Since when our own broker, which starts empty, has been lacking the fleet's records.
        self._empty_since: float | None = time.monotonic()
        self._noticed_empty = False
        if config.mosquitto is not None:
            folder = fleet.folder / "mosquitto"
            self._supervisor = BrokerSupervisor(
                config.mosquitto, self._broker, folder, self._rules()
            )
            stack.callback(self._supervisor.close)
        self._fleet_sync = stack.enter_context(FleetSync(fleet, wait=False))
        self._session = Session(fleet, stack.enter_context(open_history(fleet)), [], keyless=True)
        stack.callback(self._session.close)
        self._archive = Archive(self._session)
        stack.callback(self._archive.save)
        stack.callback(self._session.drain)
        self._follow()
        # These three are all that passes between the intake's thread and this one.
        self._needs: Needs | None = None
        self._sightings = Sightings()
        self._session.observers.append(self._sightings.observe)
        self._revocations: deque[bytes] = deque(maxlen=16)
        self._survey_at = 0.0
        self._storage = HubStorage(fleet.folder / "versions", config.max_disk_bytes())
        self._intake = Intake(fleet, self._broker, self._storage, self._revocations.append)
        stack.callback(self._intake.close)

    def run(self, stop: threading.Event) -> None:
        log.info("The hub of fleet %s keeps its data in %s.", self._fleet.id, self._fleet.folder)
        ending = threading.Event()
        works = (self._run_intake, HistoryServer(self._fleet, self._config).run)
        with ThreadPoolExecutor(len(works), "hub") as threads:
            parts = [threads.submit(work, ending) for work in works]
            try:
                self._session.wait(
                    lambda: stop.is_set() or any(each.done() for each in parts),
                    float("inf"),
                    self._tick,
                )
            finally:
                ending.set()
        for part in parts:
            part.result()

    def _run_intake(self, ending: threading.Event) -> None:
        tidied, tidy_at = None, 0.0
        while not ending.is_set():
            needs = self._needs  # Read first, so that every entry behind it is noted below.
            for record in self._sightings.take():
                self._storage.note(record)
            if needs is not None and (needs != tidied or time.monotonic() > tidy_at):
                self._storage.tidy(needs)
                tidied, tidy_at = needs, time.monotonic() + _TIDY_SECONDS
            self._intake.step(0.2)

    def _tick(self) -> None:
        if changed := self._fleet_sync.poll():
            self._devices = all_devices(self._fleet)
        if self._supervisor is not None:
            self._supervise(self._supervisor, changed)
        if changed:
            self._follow()
        self._archive.save()
        self._archive.tend_history(has_new_roster=changed)
        if time.monotonic() > self._survey_at:
            peers = self._session.peers.values()
            self._needs = needs_of(self._fleet, peers) if self._is_in_step() else None
            self._session.desired.ordered = ordered_models(self._fleet)
            self._survey_at = time.monotonic() + _SURVEY_SECONDS

    def _supervise(self, supervisor: BrokerSupervisor, changed: bool) -> None:
        if supervisor.needs_restart:
            self._empty_since, self._noticed_empty = time.monotonic(), False
            supervisor.restart(self._rules())
        elif self._empty_since is not None:
            whole = self._is_in_step()
            # The links may not have noticed yet that the previous broker has gone.
            self._noticed_empty |= not whole
            waited = time.monotonic() - self._empty_since
            if (whole and self._noticed_empty) or waited > _RESTORE_SECONDS:
                self._empty_since, changed = None, True
        while self._revocations:
            try:
                supervisor.revoke(self._revocations.popleft())
            except TrustError as error:
                log_refusal(error)
        if changed:
            supervisor.admit(self._rules())

    def _follow(self) -> None:
        peers = self._session.peers
        wanted = {device.name: device for device in self._devices if not device.is_local}
        keys = {name: device.key for name, device in wanted.items()}
        gone = [name for name, peer in peers.items() if keys.get(name) != peer.device.key]
        # A device that is gone but not removed has a new key, or awaits its record from a new root.
        removed = {device.name for device in removed_devices(self._fleet)} if gone else set()
        for name in gone:
            self._archive.drop(name, removed=name in removed)
        new = [device for name, device in wanted.items() if name not in peers]
        self._session.add_peers(self._broker, [self._archive.recall(device) for device in new])
        if new or gone:
            log.info("Devices that the hub follows: %d.", len(peers))

    def _rules(self) -> Rules:
        """Return the broker's access rules.

        Operators are admitted only once the records are restored, or they would act on a partial
        roster.
        """
        admins = self._config.mosquitto.stewards if self._config.mosquitto else ()
        topics = Topics(self._broker.prefix, self._fleet.id)
        restored = self._empty_since is None
        grants = [each for each in self._fleet.trust.grants if restored or each.role == JOIN]
        return access_rules(topics, admins, grants, self._devices)

    def _is_in_step(self) -> bool:
        peers = self._session.peers.values()
        return self._fleet_sync.in_step and all(map(self._session.is_caught_up, peers))
