"""What `edge-agent` prints of a device and its models, as text or with `--json`."""

from __future__ import annotations

from typing import Iterable, Mapping, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.formats import model_of, shadow_of
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY, full_name
from sdk.metrics import Figures
from sdk.protocol.messages import Installed, ReportedModel
from sdk.store.damage import shown_state
from sdk.store.race_results import Candidate, Race


class ModelSummary(Struct, frozen=True, kw_only=True):
    model: str
    # These fields describe the last deployment, and the race that decided it.
    state: str
    reason: Optional[str]
    candidates: Tuple[Candidate, ...]
    # These describe the version that serves, whatever became of the last deployment.
    version: Optional[str]
    selected: Optional[Candidate]
    accelerator_unused: Optional[str]
    problem: Optional[str]
    figures: Optional[Figures]
    # Each model of a release, named like "ocr/rec". These have the races, and their own metrics.
    members: Tuple[ModelSummary, ...] = ()
    # The version that is installed beside it, and answers no app.
    shadow: Optional[ModelSummary] = None

    @classmethod
    def of_all(cls, reports: Mapping[str, ReportedModel]) -> tuple[ModelSummary, ...]:
        """Summarise the models that a device holds, each with its shadow."""
        held = {name: it for name, it in reports.items() if it.state != EntryState.REMOVED}
        summaries = []
        for model in sorted(set(map(model_of, held))):
            own = cls.of(model, held.get(model) or ReportedModel(state=EntryState.SHADOW))
            shadow = held.get(shadow_of(model))
            summaries.append(replace(own, shadow=shadow and cls.of(model, shadow)))
        return tuple(summaries)

    @classmethod
    def of(cls, model: str, report: ReportedModel) -> ModelSummary:
        installed = report.active.each_member() if report.active else {}
        figures = report.figures and replace(report.figures, version=short(report.figures.version))
        parts = figures.by_model(model) if figures else {}
        members = (
            cls._of_member(model, name, report, each, parts.get(full_name(model, name)))
            for name, each in installed.items()
            if name != ONLY
        )
        whole = cls._of_member(model, ONLY, report, installed.get(ONLY), figures)
        return replace(whole, members=tuple(members))

    @classmethod
    def _of_member(
        cls,
        model: str,
        member: str,
        report: ReportedModel,
        installed: Installed | None,
        figures: Figures | None,
    ) -> ModelSummary:
        serving = (installed and installed.race) or Race()
        # The release itself gives a lost race too, since the member that ran it may be a new one.
        lost = report.race if member in (ONLY, report.member) else None
        return cls(
            model=full_name(model, member),
            state=shown_state(report.state, report.problem),
            reason=report.reason,
            candidates=(lost or serving).candidates,
            version=short(report.active.version) if report.active else None,
            selected=serving.selected,
            accelerator_unused=serving.accelerator_unused,
            problem=report.problem,
            figures=figures,
        )

    def lines(self) -> list[str]:
        remarks = self._troubles("deployment")
        if (shadow := self.shadow) is not None:
            held = shadow.version and f"The shadow {shadow.version} answers no app."
            remarks += [held, *shadow._troubles("shadow")]
        if not self.members:
            return [*self._serving(), *_indented(remarks)]
        members = (line for each in self.members for line in each._serving())
        return [f"{self.model}: {self.version} serves", *_indented((*members, *remarks))]

    def _troubles(self, what: str) -> list[str | None]:
        last = f"The last {what} is {self.state}. {self.reason or ''}"
        return [self.problem, None if self.state in EntryState.INSTALLED else last]

    def _serving(self) -> list[str]:
        serves = "nothing serves"
        if (winner := self.selected) is not None:
            serves = f"{self.version} serves as {winner.variant} on {winner.provider}"
            serves += f", {winner.p50_ms} ms" if winner.p50_ms else ""
            serves += f" for {winner.timed_on}" if winner.timed_on else ""
        drift = self.figures and self.figures.findings.drift
        shadow = self.figures and self.figures.findings.shadow
        remarks = (
            shadow and f"Its shadow {shadow.words}",
            self.accelerator_unused and f"The accelerator is not used: {self.accelerator_unused}",
            *(self.figures.warnings() if self.figures else ()),
            self.figures and self.figures.findings.audit and self.figures.findings.audit.words,
            drift and drift.changes and f"Recent calls differ from the samples: {drift.words}.",
        )
        return [f"{self.model}: {serves}", *_indented(remarks)]


def _indented(lines: Iterable[object]) -> list[str]:
    return [f"  {each}".rstrip() for each in lines if each]


class UpgradeSummary(Struct, frozen=True):
    """What became of the last `edge device upgrade`."""

    state: str
    reason: Optional[str]

    @classmethod
    def of(cls, report: ReportedModel | None) -> UpgradeSummary | None:
        is_shown = report is not None and report.state != EntryState.REMOVED
        return cls(report.state, report.reason) if report and is_shown else None

    def line(self) -> str:
        return f"Its last upgrade is {self.state}. {self.reason or ''}".rstrip()


class AgentStatus(Struct, frozen=True):
    store: str
    running: bool
    models: Tuple[ModelSummary, ...]
    upgrade: Optional[UpgradeSummary] = None

    def lines(self) -> list[str]:
        models = [line for model in self.models for line in model.lines()]
        return [
            f"The agent of {self.store} is {'running' if self.running else 'not running'}.",
            *([self.upgrade.line()] if self.upgrade else []),
            *(models or ["No model is deployed."]),
        ]


class AgentRun(Struct, frozen=True):
    # The device's name. For a clone, it is the name that the clone made for itself.
    name: str
