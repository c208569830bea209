"""Publishes the device's retained report, and the progress of its current job."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from typing import Callable

from msgspec.structs import replace

from agent.job import Job
from agent.link.reports import abridgements
from agent.link.uplink import Uplink
from agent.state.ledger import Assignment
from sdk.base.text import one_line
from sdk.bundle.signing import Signed
from sdk.captures.record import Waiting
from sdk.errors import LinkError
from sdk.hardware.board import read_board
from sdk.hardware.capability import Capability
from sdk.protocol.channels import Channel
from sdk.protocol.features import FEATURES, UPGRADES
from sdk.protocol.messages import Activity, Changes, Platform, Report, ReportedModel
from sdk.version import VERSION

log = logging.getLogger("edgeship")
_ACTIVITY_SECONDS = 0.5
_QUICK_WORK_SECONDS = 1


class Reporter:
    def __init__(self, uplink: Uplink, starts: int, free_disk: Callable[[], int | None]) -> None:
        self._uplink, self._free_disk = uplink, free_disk
        self._report = Report((starts, 0), VERSION, read_board(), features=FEATURES)
        self._started = _steady_seconds()
        self._published = False
        self._report_due = self._held_until = 0.0
        self.activity: Activity | None = None
        self._activity_sent: Activity | None = None
        self._activity_due = 0.0
        self._ended: Activity | None = None

    @property
    def counter(self) -> tuple[int, int]:
        return self._report.counter

    @property
    def uptime(self) -> float:
        return round(_steady_seconds() - self._started, 3)

    def update(
        self,
        capabilities: tuple[Capability, ...],
        models: dict[str, ReportedModel],
        has_duplicate: bool,
        too_new: str | None,
        keys: tuple[Signed, ...] = (),
        low_disk: bool = False,
        changes: Changes | None = None,
    ) -> None:
        # Reports cross the link often, so backends that do not work are left to `doctor`.
        working = tuple(each for each in capabilities if each.works)
        report = replace(
            self._report,
            capabilities=working,
            models=models,
            twin=has_duplicate,
            too_new=too_new,
            keys=keys,
            low_disk=low_disk,
            changes=changes,
        )
        self._replace(report)

    def show_launch(self, build: str | None, platform: Platform) -> None:
        features = (*FEATURES, UPGRADES)
        self._report = replace(self._report, features=features, build=build, platform=platform)

    def show_captures(self, waiting: tuple[Waiting, ...], fault: str | None) -> None:
        self._replace(replace(self._report, captures=waiting, capture_fault=fault))

    def _replace(self, report: Report) -> None:
        if report != self._report:
            # The free space changes all the time, so it only travels with other news.
            self._report = replace(report, free_disk=self._free_disk())
            self.publish_again()

    def publish_again(self) -> None:
        """Publish afresh, as when the broker may have lost what it retained.

        It counts as a new report, since hosts take its uptime for that of the moment it arrives.
        """
        counter = self.counter[0], self.counter[1] + 1
        self._report = replace(self._report, counter=counter, uptime=self.uptime)
        self._published = False

    def await_outcome(self) -> None:
        """Delay the next report briefly, so that quick work needs one report instead of two."""
        self._held_until = time.monotonic() + _QUICK_WORK_SECONDS

    def publish(self) -> None:
        is_due = time.monotonic() >= max(self._report_due, self._held_until)
        if not self._published and self._uplink.connected and is_due:
            self._report_due = time.monotonic() + self._uplink.report_gap
            self._activity_sent = None  # A host forgets it with each new report.
            try:
                self._published = self._uplink.send(Channel.REPORT, self._report)
            except LinkError as error:
                self._publish_abridged(error)
        # This follows the report, or a host would take the previous outcome for this job's.
        if self._published and self._ended is not None:
            self._uplink.send(Channel.PROGRESS, self._ended)
            self._ended = None

    def show_work(self, assignment: Assignment, job: Job) -> None:
        if not job.activity:
            return
        entry, received = assignment.entry, assignment.bytes_received + job.bytes_received
        text = f"{job.member}: {job.activity}" if job.member else job.activity
        activity = Activity(entry.model, entry.sequence, one_line(text), received)
        self.activity, self._ended = activity, None
        if activity != self._activity_sent and time.monotonic() >= self._activity_due:
            self._activity_sent, self._activity_due = activity, time.monotonic() + _ACTIVITY_SECONDS
            self._uplink.send(Channel.PROGRESS, activity)

    def end_work(self) -> None:
        """Announce the end with an empty activity, since a failed retry changes no report."""
        self._held_until = 0.0
        if self.activity is not None:
            self._ended = replace(self.activity, text="")
            self.activity = self._activity_sent = None
        self.publish()

    def _publish_abridged(self, error: LinkError) -> None:
        for models in abridgements(self._report.models):
            with suppress(LinkError):
                report = replace(self._report, models=models)
                self._published = self._uplink.send(Channel.REPORT, report)
                return
        log.error("The report cannot be sent. %s", error)
        self._published = True


def _steady_seconds() -> float:
    """Read a clock that nothing sets, and that on Linux runs on through a suspend."""
    clock = getattr(time, "CLOCK_BOOTTIME", None)
    return time.monotonic() if clock is None else time.clock_gettime(clock)
