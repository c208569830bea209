"""What a team does to its fleet in a year, through the public functions."""

import random
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import host_tools
from benchmarks.year.clock import YEAR, Clock
from sdk.base.process import python_command
from sdk.store.reader import Store
from tests.blob_servers import WebStore
from tests.processes import Hub, eventually
from tests.system.rig import Rig

MODELS = ("detector", "reader", "sorter")
# It is tried in the first quarter, and then removed from every device.
ABANDONED = "counter"
MODEL_BYTES = 50_000
SITE_DEVICES, PILOT_SITES = 3, 8
HOST, HUB, BLOBS = "EDGE_HOME", "The hub", "The blob store"
# By the share of the year that has passed: the model, and the tags of the devices that get it.
_WIDE: dict[float, tuple[str, dict[str, str]]] = {
    0.0: ("detector", {}),
    0.3: ("sorter", {"region": "0"}),
    0.7: ("reader", {}),
    0.9: ("sorter", {"region": "0"}),
}
# One device of the pilot sites is always offline, for this many deployments at a time.
_ABSENCE = 20


class Year:
    """A hub, a blob store and `size` devices, which get `size` deployments."""

    def __init__(self, rig: Rig, size: int, clock: Clock) -> None:
        self.rig, self.size, self._clock = rig, size, clock
        self.blobs = rig.enter_context(WebStore())
        host_tools.init(blobs=self.blobs.url)
        self.hub = Hub(rig.folder)
        arguments = (str(clock.path), "hub", "--config", str(self.hub.config))
        self.hub.command = python_command("benchmarks.year.clock", *arguments)
        self.devices = rig.simulate(size, target="rpi", tags=lambda it: {"region": str(it % 10)})
        rig.enter_context(self.hub)
        self.folders = {HOST: rig.fleet.folder, HUB: self.hub.data}
        self.commands, self.ever_stored = Counter[str](), Counter[str]()
        # Each version's model multiplies by its own factor.
        self.factors: dict[str, int] = {}
        self.away: str | None = None
        self._done, self._random = 0, random.Random(0)
        self._weights = self._random.randbytes(MODEL_BYTES)
        self._missed: dict[str, str] = {}
        pilots = self.devices.names[: min(PILOT_SITES * SITE_DEVICES, size // 2)]
        firsts = range(0, len(pilots) - SITE_DEVICES + 1, SITE_DEVICES)
        self._sites = [pilots[first : first + SITE_DEVICES] for first in firsts]

    def store(self, device: str) -> Store:
        return Store(self.rig.folder / "stores" / device)

    def runs(self, device: str, model: str) -> str | None:
        pointer = self.store(device).pointer(model)
        return pointer.active.version if pointer else None

    def bundle(self, model: str, factor: int) -> Path:
        """A tenth of its weights is new, so it travels as a delta."""
        new = self._random.randbytes(MODEL_BYTES // 10)
        padding = new + self._weights[len(new) :]
        return Path(self.rig.bundle(factor, name=model, target="rpi", padding=padding))

    def go_on(self, until: int) -> None:
        """Make the deployments up to number `until`, at even intervals."""
        # In a tiny fleet's year several fall on one number, and the first counts.
        wide = {round(share * self.size): each for share, each in reversed(_WIDE.items())}
        quarter = max(self.size // 4, 1)
        for number in range(self._done, until):
            if number % _ABSENCE == 1:
                self._swap_the_absent_device()
            if number == quarter:
                self._run("remove", ABANDONED, min_active=1)
                self._missed.pop(ABANDONED, None)
            if number in wide:
                model, tags = wide[number]
                names = self.devices.names
                self._deploy(model, names[9::10] if tags else names, target="rpi", tags=tags)
            elif number == 1:
                self._try_at_a_site([ABANDONED])
            else:
                self._try_at_a_site([*MODELS, *[ABANDONED] * (number < quarter)])
            self._done, seconds = number + 1, YEAR * (number + 1) // self.size
            self._clock.move_to(seconds, *(it / "versions" for it in self.folders.values()))
            self.devices.skip_time(seconds)
            self.blobs.requests.clear()

    def _try_at_a_site(self, models: Sequence[str]) -> None:
        model, site = self._random.choice(models), self._random.choice(self._sites)
        online, luck = [each for each in site if each != self.away], self._random.random()
        was_running = all(self.runs(each, model) for each in online)
        if was_running and luck < 0.06:
            self._deploy(model, online, devices=online, shadow=True)
            if luck < 0.03:
                self._run("promote", model, devices=online)
            else:
                self._run("rollback", model, devices=online, shadow=True)
            return
        self._deploy(model, site, devices=site)
        if was_running and luck < 0.11:
            self._run("rollback", model, devices=online)
        elif luck > 0.98:
            self._run("remove", model, devices=online)

    def _deploy(self, model: str, names: Sequence[str], **options: Any) -> None:
        bundle = self.bundle(model, factor := len(self.factors) + 1)
        result = self._run("deploy", bundle, min_active=len({*names} - {self.away}), **options)
        bundle.unlink()
        [version] = (it.name for it in self.folders[HOST].glob(f"versions/{result.version}*"))
        self.factors[version] = factor
        self.commands["shadow"] += result.shadow
        if self.away in names:
            self._missed[model] = version
        self.ever_stored[BLOBS] += result.uploaded_bytes
        for place, folder in self.folders.items():
            self.ever_stored[place] += disk_use([folder / "versions" / version])

    def _run(self, command: str, *arguments: object, **options: object) -> Any:
        result = getattr(host_tools, command)(*arguments, confirm=True, timeout=600, **options)
        if not result.succeeded:
            raise RuntimeError(f"`{command}` failed: {result}")
        self.commands[command] += 1
        return result

    def _swap_the_absent_device(self) -> None:
        if (name := self.away) is not None:
            self.devices.start([name])
            eventually(lambda: all(self.runs(name, m) == it for m, it in self._missed.items()))
            time.sleep(0.1)  # For its report, before the clock jumps.
        self.away, self._missed = self._random.choice(self._random.choice(self._sites)), {}
        self.devices.stop([self.away])


def disk_use(folders: Iterable[Path]) -> int:
    """The bytes of their files. Hard links count once."""
    sizes = {}
    for path in (each for folder in folders for each in folder.rglob("*") if each.is_file()):
        with suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
