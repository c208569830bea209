"""The timings of one model on one device."""

from datetime import UTC, datetime

from msgspec import Struct, field

from sdk.bench.results import Timing, TimingState


class BenchRun(Struct, frozen=True, kw_only=True):
    """One model on one device."""

    model: str
    # The first eight digits of a bundle's version, or of a plain file's hash.
    version: str | None
    device: str
    # When the run was made, by the host's clock.
    time: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    # One of "golden", "samples" or "synthetic".
    inputs: str
    # The shapes that `--shape` gave. An empty name stands for the only input.
    shapes: dict[str, tuple[int, ...]]
    timings: tuple[Timing, ...]
    # Why the run stopped early. The timings up to that point are kept.
    error: str | None = None

    @property
    def measured(self) -> tuple[Timing, ...]:
        return tuple(timing for timing in self.timings if timing.state == TimingState.MEASURED)

    @property
    def succeeded(self) -> bool:
        """Whether the run finished and measured something, and no timing failed."""
        failed = any(timing.state == TimingState.FAILED for timing in self.timings)
        return bool(self.measured) and not failed and self.error is None
