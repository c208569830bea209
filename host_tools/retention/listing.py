"""`versions`, which lists what has been deployed under a model's name, and what is still kept."""

from dataclasses import dataclass
from datetime import UTC, datetime

from host_tools.fleet.home import Fleet
from host_tools.retention.finding import known_versions, no_such_model
from host_tools.retention.inventory import DEVICES, Known, open_inventory
from sdk.base.formats import check_name
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.manifest import short
from sdk.bundle.release import split_name


@dataclass(frozen=True)
class ModelVersion:
    # The first eight digits, as every command shows them, and all of them.
    version: str
    digest: str
    # When it was first deployed, by which key, and with what --meta. None where it is not known.
    deployed: datetime | None
    key: str | None
    meta: dict[str, str]
    # The targets of the devices that were given it.
    targets: tuple[str, ...]
    # How many devices run it, as they last reported.
    devices: int
    # Where its files are: "host", "hub", "blobs" and "devices". If only devices have them, only
    # those devices can go back to it.
    kept: tuple[str, ...]
    # Why it stays. None if it is gone, or if the next clean-up deletes it.
    why_kept: str | None


@dataclass(frozen=True)
class ModelVersions:
    model: str
    # Newest first.
    versions: tuple[ModelVersion, ...]
    # Which places could not be asked, and why.
    notes: tuple[str, ...]


def versions(name: str, *, progress: Progress = ignore_progress) -> ModelVersions:
    """List the versions of the model `name`, newest first, and say where each is still kept.

    Pass one that is kept to `rollback(name, to=...)`. A release's members have its versions.
    """
    name, fleet = check_name(split_name(name)[0], "model"), Fleet.open()
    with open_inventory(fleet, progress) as inventory:
        if not (found := known_versions(inventory, name, progress)):
            error = no_such_model(name, known_versions(inventory, None, progress))
            error.args = (" ".join([str(error).strip(), *inventory.problems.values()]),)
            raise error
    rows = [_row(fleet, each) for each in found]
    rows.sort(key=lambda row: -row.deployed.timestamp() if row.deployed else 0)
    return ModelVersions(name, tuple(rows), tuple(inventory.problems.values()))


def _row(fleet: Fleet, known: Known) -> ModelVersion:
    """The history may lack a version that the blob store lists, as in a fresh home."""
    firsts = [(known.use.first_used, known.use.key, known.use.meta)] if known.use else []
    for record in known.records:
        grant = fleet.trust.grant_of(record.key) if record.key else None
        firsts.append(
            (datetime.fromtimestamp(record.first, UTC), grant.name if grant else None, record.meta)
        )
    firsts.sort(key=lambda each: each[0])
    kept = (*known.places, *[DEVICES] * bool(known.holders))
    return ModelVersion(
        version=short(known.version),
        digest=known.version,
        deployed=firsts[0][0] if firsts else None,
        key=next((key for _, key, _ in firsts if key), None),
        meta=next((meta for _, _, meta in firsts if meta), {}),
        targets=tuple(sorted(known.targets)),
        devices=len(known.running),
        kept=kept,
        why_kept=known.why_kept if kept else None,
    )
