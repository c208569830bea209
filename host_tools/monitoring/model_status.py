"""How each model is doing on one device, from the device's entries and its report."""

from dataclasses import dataclass
from dataclasses import replace as changed
from datetime import UTC, datetime

from msgspec.structs import replace

from host_tools.connection.session.peer import Peer
from host_tools.monitoring.drift_verdicts import DriftVerdict, drift_verdict
from host_tools.monitoring.local_store import damage_of
from host_tools.monitoring.shadows import (
    NO_ACTIVE_VERSION,
    NO_AGENT,
    ShadowStatus,
    of_release,
    with_findings,
)
from sdk.app.metering.marks import marked_versions
from sdk.app.metering.spool import with_spooled
from sdk.base.formats import AGENT, model_of, shadow_of
from sdk.base.locks import is_locked
from sdk.base.paths import local_store
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY, full_name, split_name
from sdk.metrics import Figures
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Hello, ReportedModel
from sdk.store.damage import shown_state
from sdk.store.race_results import Candidate, Race
from sdk.store.reader import Store

STOPPED = "A rollout was stopped:"


@dataclass(frozen=True)
class ModelStatus:
    model: str
    # The state of the last deployment, which need not be the version that serves, or "damaged".
    state: str
    reason: str | None
    version: str | None
    previous_version: str | None
    # Why the data came through the broker, although there is a blob store.
    blob_store_unused: str | None
    # What is wrong with the version that serves, such as a damaged file.
    problem: str | None
    selected: Candidate | None
    candidates: tuple[Candidate, ...]
    accelerator_unused: str | None
    # The metrics of the version that serves. They are current if the device is online.
    figures: Figures | None
    # How its recent calls compare with its samples. In a release, only the members have this.
    drift: DriftVerdict | None = None
    # The version that runs beside it on live calls, and answers no app.
    shadow: ShadowStatus | None = None
    # Each model of a release, named like "ocr/rec". These have the races, and their own metrics.
    members: tuple["ModelStatus", ...] = ()
    # The versions that apps have loaded. An offline device lists them only if one was left behind.
    app_versions: tuple[str, ...] = ()
    # The version that `state` is about, which is None for a removal, and when it was deployed.
    given_version: str | None = None
    given_at: datetime | None = None
    # True if it is pending because of a fault, and not because the work takes time.
    blocked: bool = False

    @property
    def left_behind(self) -> tuple[str, ...]:
        """The versions that apps still run, other than the one that serves."""
        return tuple(each for each in self.app_versions if each != self.version)

    @property
    def served(self) -> tuple["ModelStatus", ...]:
        """The models that apps call: the members of a release, or else this model itself."""
        return self.members or (self,)


def model_statuses(peer: Peer) -> tuple[ModelStatus, ...]:
    """Return the device's models by name. A shadow is part of its model, and never one itself."""
    names = {*peer.entries, *(peer.report.models if peer.report else ())} - {AGENT}
    held = {name: _model_status(peer, name) for name in names if not _is_gone(peer, name)}
    held = {name: each for name, each in held.items() if each.state != EntryState.REMOVED}
    models = [held.get(name) or _only_shadowed(name) for name in sorted(set(map(model_of, held)))]
    if peer.device.is_local and peer.hello is None:
        models = [_as_stored(model) for model in models]
    models = [_with_drift(model, peer) for model in models]
    return tuple(_with_shadow(it, held.get(shadow_of(it.model)), peer) for it in models)


def _with_drift(model: ModelStatus, peer: Peer) -> ModelStatus:
    if model.members:
        return changed(model, members=tuple(_with_drift(each, peer) for each in model.members))
    verdict = drift_verdict(
        model.figures,
        is_active=model.version is not None,
        has_agent=_has_agent(peer),
        features=peer.report.features if peer.report else (),
    )
    return changed(model, drift=verdict)


def _has_agent(peer: Peer) -> bool:
    return not peer.device.is_local or is_locked(Store(local_store()).lock)


def _only_shadowed(name: str) -> ModelStatus:
    """Return the status of a model that has a shadow, and has never been deployed itself."""
    return ModelStatus(name, EntryState.SHADOW, None, None, None, None, None, None, (), None, None)


def _with_shadow(model: ModelStatus, stored: ModelStatus | None, peer: Peer) -> ModelStatus:
    """`stored` is the status of the shadow's own entry."""
    known = peer.entries.get(shadow_of(model.model))
    given = short(known.entry.version) if known and known.entry.version else None
    if stored is None or (version := stored.version or given) is None:
        return model
    obstacle = NO_ACTIVE_VERSION if model.version is None else None
    obstacle = obstacle or (None if _has_agent(peer) else NO_AGENT)
    winners = {split_name(each.model)[1]: each.selected for each in stored.served}
    whole = ShadowStatus(version, stored.state, stored.reason or stored.problem, stored.selected)
    whole = changed(whole, given_at=stored.given_at, blocked=stored.blocked)

    def of(served: ModelStatus) -> ShadowStatus:
        shadow = changed(whole, selected=winners.get(split_name(served.model)[1]))
        return with_findings(shadow, served.figures, obstacle, is_installed=bool(stored.version))

    if not model.members:
        return changed(model, shadow=of(model))
    shadows = list(map(of, model.members))
    members = tuple(
        changed(each, shadow=it) for each, it in zip(model.members, shadows, strict=True)
    )
    return changed(model, shadow=of_release(whole, shadows), members=members)


def _is_gone(peer: Peer, name: str) -> bool:
    """Whether a model is being removed and the device has nothing of it left to show."""
    known, report = peer.entries.get(name), peer.model(name)
    if known is None or known.entry.version:
        return False
    if report is None:
        return True
    return report.entry == known.signed and not (report.active or report.reason or report.problem)


def _model_status(peer: Peer, name: str) -> ModelStatus:
    report, known = (
        peer.model(name) or ReportedModel(state=EntryState.PENDING),
        peer.entries.get(name),
    )
    state, reason, blocked = report.state, report.reason, bool(report.reason)
    if known is not None and (refusal := peer.cannot_take(known)):
        state, reason = EntryState.REJECTED, refusal
    elif known is not None and known.signed != report.entry:
        obstacle = peer.obstacle(known)
        state, blocked = EntryState.PENDING, bool(obstacle)
        reason = obstacle or "The device has not confirmed it yet."
    elif state == EntryState.PENDING and peer.activity is not None and peer.activity.model == name:
        reason, blocked = peer.activity.text, False
    elif known is not None and known.entry.wave and known.entry.wave.stopped and not reason:
        reason = f"{STOPPED} {known.entry.wave.stopped}"
    installed = report.active.each_member() if report.active else {}
    races = {member: each.race or Race() for member, each in installed.items()}
    race = races.get(ONLY, Race())
    whole = ModelStatus(
        model=name,
        state=shown_state(state, report.problem),
        reason=reason,
        version=short(report.active.version) if report.active else None,
        previous_version=short(report.previous.version) if report.previous else None,
        blob_store_unused=report.detour,
        problem=report.problem,
        selected=race.selected,
        candidates=race.candidates,
        accelerator_unused=race.accelerator_unused,
        figures=None,
        app_versions=tuple(map(short, _app_versions(peer, name, report))),
        given_version=short(known.entry.version) if known and known.entry.version else None,
        given_at=given_at(known),
        blocked=blocked and state == EntryState.PENDING,
    )
    members = (
        changed(
            whole,
            model=full_name(name, member),
            selected=race.selected,
            candidates=race.candidates,
            accelerator_unused=race.accelerator_unused,
        )
        for member, race in races.items()
        if member != ONLY
    )
    return with_figures(changed(whole, members=tuple(members)), _metrics(peer, name, report))


def given_at(known: VerifiedEntry | None) -> datetime | None:
    """An entry's sequence is the clock of the host that signed it, which may be far ahead."""
    seconds = known.entry.sequence // 1000 if known else None
    return None if seconds is None else datetime.fromtimestamp(min(max(seconds, 0), 2**32), UTC)


def with_figures(model: ModelStatus, figures: Figures | None) -> ModelStatus:
    """Return the status with these metrics, and give each member its part of them."""
    parts = figures.by_model(model.model) if figures else {}
    members = tuple(changed(each, figures=parts.get(each.model)) for each in model.members)
    return changed(model, figures=figures, members=members)


def _as_stored(model: ModelStatus) -> ModelStatus:
    """Update the status from the local store, which no agent watches between commands."""
    if model.version is None:
        return model
    store = Store(local_store())
    damage = damage_of(store, model.model)
    found = changed(
        model,
        state=shown_state(model.state, damage),
        problem=f"{damage} Deploy it again." if damage else model.problem,
    )
    members = (changed(each, state=found.state, problem=found.problem) for each in model.members)
    figures = with_spooled(store, model.model, model.version, model.figures)
    return with_figures(changed(found, members=tuple(members)), figures)


def current_hello(peer: Peer) -> Hello | None:
    """Return the device's answer to a hello, unless it has reported since."""
    is_outdated = peer.hello and peer.report and peer.hello.counter < peer.report.counter
    return None if is_outdated else peer.hello


def _app_versions(peer: Peer, name: str, report: ReportedModel) -> tuple[str, ...]:
    if peer.device.is_local:
        return marked_versions(Store(local_store()), name)
    hello = current_hello(peer)
    return hello.app_versions.get(name, ()) if hello else report.app_versions


def _metrics(peer: Peer, name: str, report: ReportedModel) -> Figures | None:
    hello = current_hello(peer)
    for figures in (hello and hello.figures.get(name), report.figures):
        if figures and report.active and figures.version == report.active.version:
            return replace(figures, version=short(figures.version))
    return None
