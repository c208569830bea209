"""What `edge-agent` prints of a device and its models, as text or with `--json`."""

from __future__ import annotations

from typing import Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.metrics import Figures
from sdk.protocol.messages import ReportedModel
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

    @classmethod
    def of(cls, model: str, report: ReportedModel) -> ModelSummary:
        serving = (report.active and report.active.race) or Race()
        return cls(
            model=model,
            state=shown_state(report.state, report.problem),
            reason=report.reason,
            candidates=(report.race or serving).candidates,
            version=short(report.active.version) if report.active else None,
            selected=serving.selected,
            accelerator_unused=serving.accelerator_unused,
            problem=report.problem,
            figures=report.figures
            and replace(report.figures, version=short(report.figures.version)),
        )

    def lines(self) -> list[str]:
        serves = "nothing serves"
        if (winner := self.selected) is not None:
            serves = (
                f"{self.version} serves as {winner.variant} on {winner.provider}, "
                f"{winner.p50_ms} ms"
            )
            serves += f" for {winner.timed_on}" if winner.timed_on else ""
        remarks = (
            self.accelerator_unused and f"The accelerator is not used: {self.accelerator_unused}",
            self.problem,
            *(self.figures.warnings() if self.figures else ()),
            self.state != EntryState.ACTIVE
            and f"The last deployment is {self.state}. {self.reason or ''}",
        )
        return [f"{self.model}: {serves}", *(f"  {each}".rstrip() for each in remarks if each)]


class AgentStatus(Struct, frozen=True):
    store: str
    running: bool
    models: Tuple[ModelSummary, ...]

    def lines(self) -> list[str]:
        models = [line for model in self.models for line in model.lines()]
        return [
            f"The agent of {self.store} is {'running' if self.running else 'not running'}.",
            *(models or ["No model is deployed."]),
        ]


class AgentRun(Struct, frozen=True):
    # The device's name. For a clone, it is the name that the clone made for itself.
    name: str
