"""The one rule for which versions a host, a hub and a blob store keep. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.formats import check_digest, model_of
from sdk.bundle.blob import Blob
from sdk.limits import KEPT_VERSIONS, NEW_VERSION_SECONDS, REMOVED_MODEL_SECONDS
from sdk.protocol.messages import Entry
from sdk.store.policy import RunPolicy

ASKED = "a device is to run it"
HELD = "a device holds it"
ORDERED = "a standing order gives it"
RECENT = f"it is one of the last {KEPT_VERSIONS} deployed"
NEW = "it was stored or deployed in the last day"
UNSURE = "the hub has not yet heard what every device needs"


class Deployed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Says that devices of a target were given a version. It lies beside the version's files."""

    model: str
    target: str
    version: str
    # Seconds since 1970, by the clocks of the hosts that deployed it.
    first: float
    last: float
    # The public key and the --meta of its first deployment.
    key: str | None = None
    meta: dict[str, str] = {}
    # The options of its last deployment. None if only rollbacks to it are known.
    policy: RunPolicy | None = None
    # Leads to all its files in the place that holds this record.
    catalog: Blob | None = None

    def __post_init__(self) -> None:
        check_digest(self.version)

    @classmethod
    def of(cls, entry: Entry, target: str, key: str, at: float) -> "Deployed":
        # Whether apps are ready for another interface is asked anew each time.
        policy = replace(RunPolicy.of(entry), allow_interface_change=False)
        return cls(
            model=model_of(entry.model),
            target=target,
            version=entry.version or "",
            first=at,
            last=at,
            key=key,
            meta=entry.meta,
            policy=None if entry.undoes else policy,
            catalog=entry.catalog,
        )


def merge_records(records: Iterable[Deployed]) -> list[Deployed]:
    """Return one record for each model, target and version."""
    merged: dict[tuple[str, str, str], Deployed] = {}
    for new in sorted(records, key=lambda each: each.last):
        old = merged.get(subject := (new.model, new.target, new.version), new)
        merged[subject] = replace(
            min(old, new, key=lambda each: each.first),
            last=new.last,
            policy=new.policy or old.policy,
            catalog=new.catalog or old.catalog,
        )
    return list(merged.values())


class Stored(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A version in one place: on a host, on the hub or in a blob store."""

    version: str
    # Why it stays, or None if nothing needs it.
    why_kept: str | None = None
    deployed: tuple[Deployed, ...] = ()


class Needs(NamedTuple):
    """What the fleet's devices and standing orders need now."""

    # Each version, with the reason.
    versions: Mapping[str, str]
    # The names that they have. None if some device is not known well enough to tell.
    models: frozenset[str] | None = None
    # The catalogs that they name, each with its version.
    catalogs: frozenset[tuple[str, Blob]] = frozenset()


def why_kept(
    stored_at: Mapping[str, float], records: Iterable[Deployed], needs: Needs, now: float
) -> dict[str, str]:
    """Return the reason for each version that stays, of those whose time is in `stored_at`."""
    reasons = {it: NEW for it, at in stored_at.items() if now - at < NEW_VERSION_SECONDS}
    series = defaultdict(list)
    for record in sorted(merge_records(records), key=lambda each: -each.last):
        series[record.model, record.target].append(record)
    for (model, _), latest in series.items():
        is_removed = needs.models is not None and model not in needs.models
        if not is_removed or now - latest[0].last < REMOVED_MODEL_SECONDS:
            reasons |= {each.version: RECENT for each in latest[:KEPT_VERSIONS]}
    reasons |= needs.versions
    return {version: reasons[version] for version in stored_at if version in reasons}
