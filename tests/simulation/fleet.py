"""Many simulated devices, enrolled in the test's `EDGE_HOME`. `devices.py` says what is real."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msgspec.structs import asdict, replace

from host_tools.fleet.devices import Device, new_config, register_all
from sdk.bundle.signing import SigningKey
from sdk.store.reader import Store
from tests.processes import eventually
from tests.simulation import devices, upgrades

# paho waits with select(), which ends at descriptor 1,023. A device has three, and its files.
_DEVICES_PER_PROCESS = 125


class SimulatedFleet:
    """Devices `PREFIX-0001` and on. Where a method takes `names`, None means all of them."""

    def __init__(
        self,
        fleet,
        broker,
        folder,
        count,
        *,
        prefix="sim",
        target="local",
        tags=None,
        distant=False,
        launched=False,
    ):
        """`tags` is a mapping, or a function of the device's number that gives one.

        `launched` devices take agent upgrades.
        """
        self._launched = launched
        self.names = [f"{prefix}-{number:04}" for number in range(1, count + 1)]
        self.log = folder / f"{prefix}.log"
        self._configs, self._processes = {}, []
        if distant:
            broker = devices.DistantBroker(**asdict(broker))
        enrolled = []
        for number, name in enumerate(self.names, 1):
            config = replace(new_config(fleet, name, broker), store=str(folder / "stores" / name))
            self._configs[name] = config
            own_tags = tags(number) if callable(tags) else tags or {}
            enrolled.append(Device(name, SigningKey(config.device_key).public, target, own_tags))
        register_all(fleet, enrolled)
        for first in range(0, count, _DEVICES_PER_PROCESS):
            process = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), devices.prepare, (self.log, count)
            )
            self._processes.append((process, self.names[first : first + _DEVICES_PER_PROCESS]))

    def start(self, names=None):
        """Start their agents, and wait until each is connected."""
        started = [
            process.submit(devices.start, [self._configs[name] for name in own], self._launched)
            for process, own in self._shares(names)
        ]
        for each in started:
            each.result()
        eventually(lambda: self.connected() >= set(self.names if names is None else names))
        return self

    def stop(self, names=None):
        self._each(devices.stop, names)

    def close(self):
        """As a power cut: no device says goodbye."""
        for process, _ in self._processes:
            process.shutdown(cancel_futures=True)

    def connected(self):
        return {name for up in self._each(devices.connected, None) for name in up if up[name]}

    def active(self, model="scaler"):
        """The installed version that each device's store gives to apps, or None."""
        stores = {name: Store(Path(config.store)) for name, config in self._configs.items()}
        pointers = {name: store.pointer(model) for name, store in stores.items()}
        return {name: pointer and pointer.active for name, pointer in pointers.items()}

    def versions(self, model="scaler"):
        """The whole hash of each of those."""
        return {name: each and each.version for name, each in self.active(model).items()}

    def call(self, model="scaler", count=100, *, names=None, slowdown=1.0, bad_version=None):
        """Apps make `count` calls. A version that starts with `bad_version` gives them NaN."""
        self._each(devices.call, names, model, count, slowdown, bad_version)

    def keep_calling(self, model="scaler", count=20, *, slowdown=1.0, bad_version=None):
        """As `call`, twice a second from now on."""
        self._each(devices.keep_calling, None, model, count, slowdown, bad_version)

    def report_figures(self, names=None):
        """As when the hours between two reports of the live figures have passed."""
        self._each(devices.report_figures, names)

    def skip_time(self, seconds):
        """From now on, the clock that gives their uptime is this far ahead of the real one."""
        self._each(devices.skip_time, None, seconds)

    def end_trials(self, how, names=None):
        """How these devices' trials of a new agent end from now on: see `upgrades.py`."""
        self._each(upgrades.end_trials, names, how)

    def _shares(self, names):
        return [
            (process, [name for name in own if names is None or name in names])
            for process, own in self._processes
        ]

    def _each(self, function, names, *arguments):
        calls = [process.submit(function, own, *arguments) for process, own in self._shares(names)]
        return [call.result() for call in calls]
