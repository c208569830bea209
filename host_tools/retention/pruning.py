"""`prune`, which frees this host, the hub and the blob store of the versions that nothing needs."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from host_tools.artifacts.retention import Stored
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import Confirm
from host_tools.retention.blob_sweep import BlobSweeper, Sweep, doubt
from host_tools.retention.inventory import BLOBS, DEVICES, HOST, HUB, Inventory, open_inventory
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import format_size
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, InputError
from sdk.transfer.blob_client import BlobStoreError


@dataclass(frozen=True)
class PrunedPlace:
    # "host", "hub" or "blobs".
    place: str
    # The versions that go, and the bytes that this frees, with what killed commands left behind.
    versions: tuple[str, ...] = ()
    size: int = 0
    # How many versions stay, for each reason.
    kept: dict[str, int] = field(default_factory=dict)
    # Why this place was left as it is, or not finished.
    problem: str | None = None


@dataclass(frozen=True)
class Pruning:
    places: tuple[PrunedPlace, ...]
    # False if this only says what would go.
    deleted: bool

    @property
    def succeeded(self) -> bool:
        """Whether every place could be pruned."""
        return not any(each.problem for each in self.places)


# What would go from a place, and the function that deletes it and returns what went.
_Step = tuple[PrunedPlace, Callable[[], PrunedPlace] | None]


def prune(
    *,
    dry_run: bool = False,
    confirm: Confirm | bool = False,
    announce: Callable[[Pruning], None] = lambda pruning: None,
    progress: Progress = ignore_progress,
) -> Pruning:
    """Delete the versions that nothing needs from this computer, the hub and the blob store.

    A version stays if a device or a standing order has it, if it is one of the last ten of its
    model and target, or if it was stored in the last day. `announce` is called with what would go,
    and nothing is deleted unless `confirm` then agrees. A place whose needs are in doubt is left
    alone, so check `succeeded`, or each place's `problem`.
    """
    with open_inventory(Fleet.open(), progress) as inventory:
        progress("looking at what is stored")
        found = (_on_host(inventory), _on_hub(inventory), _in_blob_store(inventory, progress))
        steps = [each for each in found if each]
        planned = Pruning(tuple(place for place, _ in steps), deleted=False)
        if dry_run or not any(each.versions or each.size for each in planned.places):
            return planned
        progress("")
        announce(planned)
        size = format_size(sum(each.size for each in planned.places))
        if confirm is False:
            raise InputError(f"Nothing was deleted. Add --yes to free {size}.")
        if confirm is not True and not confirm(f"Delete {size} for good?"):
            raise InputError("Not confirmed, so nothing was deleted.")
        return Pruning(tuple(map(_carry_out, steps)), deleted=True)


def _carry_out(step: _Step) -> PrunedPlace:
    planned, delete = step
    try:
        return delete() if delete and (planned.versions or planned.size) else planned
    except EdgeError as error:
        return PrunedPlace(planned.place, kept=planned.kept, problem=str(error))


def _place(place: str, reasons: Mapping[str, str | None], size: int) -> PrunedPlace:
    spare = tuple(sorted(short(version) for version, why in reasons.items() if why is None))
    return PrunedPlace(place, spare, size, dict(Counter(filter(None, reasons.values()))))


def _reasons(stored: Iterable[Stored]) -> dict[str, str | None]:
    return {each.version: each.why_kept for each in stored}


def _on_host(inventory: Inventory) -> _Step:
    if problem := inventory.problems.get(DEVICES):
        return PrunedPlace(HOST, problem=problem), None
    folders = inventory.session.version_store.folders
    reasons = folders.reasons(inventory.needs)
    names = [*folders.leftovers(), *(it for it, why in reasons.items() if why is None)]
    planned = _place(HOST, reasons, folders.size(names))

    def delete() -> PrunedPlace:
        # The user may have taken long to agree, while other commands deployed.
        now = folders.reasons(inventory.needs)
        gone = [name for name in names if not now.get(name) and folders.drop(name)]
        versions = tuple(sorted(short(name) for name in gone if name in reasons))
        left = folders.size(set(names) - set(gone))
        return replace(planned, versions=versions, size=planned.size - left)

    return planned, delete


def _on_hub(inventory: Inventory) -> _Step | None:
    hub, (stored, size) = inventory.hub, inventory.on_hub
    if problem := inventory.problems.get(HUB):
        return PrunedPlace(HUB, problem=problem), None
    if hub is None:
        return None
    planned = _place(HUB, _reasons(stored), size)

    def delete() -> PrunedPlace:
        spare = [each.version for each in stored if each.why_kept is None]
        hub.prune(spare)
        left = {short(each.version) for each in hub.versions()[0]}
        gone = tuple(each for each in planned.versions if each not in left)
        return replace(planned, versions=gone, size=size if gone else 0)

    return planned, delete


def _in_blob_store(inventory: Inventory, progress: Progress) -> _Step | None:
    if inventory.fleet.settings.blobs is None:
        return None
    if problem := doubt(inventory):
        return PrunedPlace(BLOBS, problem=problem), None

    def described(sweep: Sweep) -> PrunedPlace:
        return _place(BLOBS, sweep.reasons, sum(sweep.blobs.values()))

    def delete() -> PrunedPlace:
        try:
            return described(sweeper.sweep(planned, progress))
        except BlobStoreError as error:
            fix = "Allow the write key to delete, and prune" if error.is_refusal else "Prune"
            raise EdgeError(
                f"Cannot delete from the blob store: {str(error).rstrip('.')}. {fix} again."
            ) from error

    if index := inventory.blob_index:
        with inventory.asking_blob_store():
            sweeper = BlobSweeper(inventory, index)
            planned = sweeper.plan()
            return described(planned), delete
    return PrunedPlace(BLOBS, problem=inventory.problems[BLOBS]), None
