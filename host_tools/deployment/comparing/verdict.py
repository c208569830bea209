"""The result of comparing two versions, and whether it stops a deployment. No I/O."""

from dataclasses import dataclass

from host_tools.base.options import is_number
from sdk.errors import EdgeError, InputError

DEFAULT_MAX_CHANGE = 50.0
# This --max-change lets every version through, whatever the labels say.
ANY_CHANGE = 100.0
# Two good runs of one training differ by about this many points. Accuracy has plainly moved only
# if its whole paired 95% interval lies beyond that.
_MARGIN = 2.0


@dataclass(frozen=True)
class ChangedClass:
    name: str
    decisions: int
    changed: int


@dataclass(frozen=True)
class LabelledAccuracy:
    """Both versions on the labels, in points."""

    # "accuracy", or "metric" for the score of --metric.
    measure: str
    running: float
    new: float
    # The paired 95% interval of `running` minus `new`, or None for a single sample.
    drop_interval: tuple[float, float] | None

    @property
    def is_plainly_worse(self) -> bool:
        return self.drop_interval is not None and self.drop_interval[0] > _MARGIN

    @property
    def is_plainly_better(self) -> bool:
        return self.drop_interval is not None and self.drop_interval[1] < -_MARGIN


@dataclass(frozen=True, kw_only=True)
class VersionComparison:
    """One model of a deployment, against one version that it replaces."""

    model: str
    # The first eight digits of the version that `devices` run.
    running: str
    devices: tuple[str, ...]
    # Why no comparison was made. The figures below are then empty.
    not_compared: str | None = None
    samples: int = 0
    # The output that changes most, and what its decisions are, such as "answers" or "boxes".
    output: str | None = None
    unit: str | None = None
    decisions: int = 0
    changed: int = 0
    # `changed` as a share of `decisions`, in points.
    change: float | None = None
    # The classes that account for most of the change.
    classes: tuple[ChangedClass, ...] = ()
    accuracy: LabelledAccuracy | None = None
    # Why this stops the deployment, if it does.
    stop: str | None = None
    notes: tuple[str, ...] = ()
    seconds: float = 0.0

    def __str__(self) -> str:
        subject = f"'{self.model}' {self.running} on {self.devices[0]}"
        subject += f" and {len(self.devices) - 1:,} more" * (len(self.devices) > 1)
        if self.not_compared:
            return f"No comparison was made with {subject}: {self.not_compared}"
        text = (
            f"Compared with {subject}, on {self.samples:,} samples in {self.seconds:.1f} s: "
            f"{self.changed:,} of {self.decisions:,} {self.unit} change ({self.change:.1f}%)"
        )
        if self.classes:
            most = (f"{x.name} ({x.changed:,} of {x.decisions:,})" for x in self.classes)
            text += f", most of all {', '.join(most)}"
        if (found := self.accuracy) is not None:
            what = "Accuracy" if found.measure == "accuracy" else "The metric"
            text += f". {what} on the labels goes from {found.running:.1f}% to {found.new:.1f}%"
        return " ".join((f"{text}.", *self.notes))


class ComparisonError(EdgeError):
    """The new version is plainly worse than the running one, or changes too many answers.

    Nothing was sent. `comparisons` has the figures.
    """

    def __init__(self, message: str, comparisons: tuple[VersionComparison, ...] = ()) -> None:
        super().__init__(message)
        self.comparisons = comparisons


def check_max_change(max_change: float | None) -> None:
    if max_change is not None and not (is_number(max_change) and 0 <= max_change <= ANY_CHANGE):
        raise InputError(f"--max-change is {max_change!r}. Give points, from 0 to 100.")


def reason_to_stop(found: VersionComparison, max_change: float | None) -> str | None:
    """Labels that show a gain lift the default limit, but never one that the user has set."""
    if found.change is None or max_change == ANY_CHANGE:
        return None
    if found.accuracy and found.accuracy.is_plainly_worse:
        return "the new version is plainly worse on the labels"
    if max_change is None and found.accuracy and found.accuracy.is_plainly_better:
        return None
    limit = DEFAULT_MAX_CHANGE if max_change is None else max_change
    if 100 * found.changed <= limit * found.decisions:
        return None
    return f"the new version changes more than {limit:g}% of the {found.unit}"


def raise_if_stopped(comparisons: tuple[VersionComparison, ...]) -> None:
    if not (stopping := [each for each in comparisons if each.stop]):
        return
    raise ComparisonError(
        f"Nothing was sent, because {stopping[0].stop}.\n"
        + "".join(f"{each}\n" for each in stopping)
        + "Check the order of its classes, and its preprocessing. To deploy it anyway, add "
        f"--max-change {ANY_CHANGE:g}.",
        comparisons,
    )
