"""What real agents catch, and how soon. Each function here watches one device in real time."""

from collections.abc import Iterator

import host_tools
from benchmarks.field import bundles
from benchmarks.field.cases import CONDITIONS, Case
from benchmarks.field.device import App, Device, Progress, started, wait_for_races
from benchmarks.report import Row
from host_tools.monitoring.drift import ModelDrift
from sdk.findings import DriftState

MOST_SAMPLED_CALLS = 500
# An app gives samples at the same rate up to 30 calls a second, so most need not call that often.
_SLOW, _FAST = 5, 100
# The timings hold for an app that keeps up this share of its rate, or they are not what was asked.
_KEPT_UP = 0.95
_PATIENCE_SECONDS = 420
_SHADOW_CALLS = 20
# Others than those by which the degraded int8 was chosen.
_SCORED_PICTURES = slice(-400, None)
_FAULTS = {"shifted": "classes shifted by one", "blind": "blind"}


def broken_version(case: Case, fault: str) -> Iterator[Row]:
    """A canary wave gets a broken fine-tune that was built with no samples."""
    with started(case) as device:
        device.install("default")
        sound = device.status().version
        with App(case, _SLOW) as app:
            rollout = device.deploy(fault, canary=1, timeout=_PATIENCE_SECONDS * 2).rollout
            took = app.progress()
            is_back = app.until(lambda: device.status().version == sound, 60)
    assert rollout is not None
    live = rollout.live_answers
    caught = rollout.state == "stopped" and "--max-change" in (rollout.reason or "") and is_back
    found = f"{rollout.state}: {rollout.reason}"
    if caught and live is not None:
        found = f"rolled back, as {live.change:.0f}% of the answers changed in {live.calls} calls"
    yield _catch(f"{case.title}, {_FAULTS[fault]}, as a canary", took, caught, found)


def degraded_int8(case: Case) -> Iterator[Row]:
    manifest = bundles.manifest_of(case, "degraded")
    calls = bundles.prepared(case, _SCORED_PICTURES)
    expected, (int8,) = bundles.answers(bundles.file_of(case), calls), manifest.variants
    degraded = bundles.file_of(case, "degraded", int8.name)
    before = bundles.loss(manifest, expected, bundles.answers(degraded, calls))
    with started(case) as device:
        device.install("degraded")
        with App(case, _FAST) as app:
            served = app.model.variant
            demoted = app.until(lambda: app.model.variant != served, _PATIENCE_SECONDS)
            took, audit = app.progress(), device.findings().audit
        after = bundles.loss(manifest, expected, [app.model.infer(each) for each in calls])
        reasons = [x.reason for x in device.status().candidates if x.verdict == "demoted"]
    what = (
        f"{case.title}, int8 with ranges {manifest.metadata['widened']} times too wide, which "
        f"loses {100 * before.loss:.1f} points and changes {before.change:.0%} of the decisions"
    )
    found = f"not demoted: {audit.words if audit else 'there is no audit'}"
    if reasons:
        found = f"demoted ({reasons[0]}), and the app now loses {100 * after.loss:.1f} points"
    caught = served == int8.name and demoted and bool(reasons) and after.loss < before.loss / 2
    yield _catch(what, took, caught, found)


def changed_pictures(case: Case, condition: str) -> Iterator[Row]:
    with started(case) as device:
        device.install("default")
        with App(case, _SLOW) as app:
            app.until(lambda: _verdict(device), _PATIENCE_SECONDS)
            took, flagged, words = _flag(device, app, condition)
    yield _catch(f"{case.title}, {condition} pictures", took, flagged, words)


def timings(case: Case) -> Iterator[Row]:
    """Each time is from the first call, or from the first changed one."""
    with started(case) as device:
        device.install("default")
        device.install("next", shadow=True)
        wait_for_races()
        with App(case, _FAST) as app:
            times: dict[str, Progress] = {}

            def has_both() -> bool:
                shadow = device.findings().shadow
                if "shadow" not in times and shadow and shadow.calls >= _SHADOW_CALLS:
                    seen = device.status().shadow
                    if seen and seen.calls >= _SHADOW_CALLS:
                        times["shadow"] = app.progress()
                if "drift" not in times and _verdict(device):
                    times["drift"] = app.progress()
                return len(times) == 2

            app.until(has_both, _PATIENCE_SECONDS)
            took, flagged, _ = _flag(device, app, "dark")
    yield _timing(f"{case.title}: a shadow's {_SHADOW_CALLS}th call", times.get("shadow"), 180)
    yield _timing(f"{case.title}: drift's first verdict", times.get("drift"), 60)
    yield _timing(f"{case.title}: dark pictures are flagged", took if flagged else None, 240)


def _verdict(device: Device) -> bool:
    found = device.findings().drift
    has_one = found is not None and found.state in DriftState.VERDICTS
    return has_one and _asked().state in DriftState.VERDICTS


def _asked() -> ModelDrift:
    """Through the broker, as `edge drift` has it."""
    return host_tools.drift(bundles.NAME).devices[0].models[0]


def _flag(device: Device, app: App, name: str) -> tuple[Progress, bool, str]:
    """Change the pictures, and wait until drift says how."""
    condition, before = CONDITIONS[name], _asked()
    if before.state != DriftState.STEADY:
        return app.progress(), False, f"not steady before the change: {before.text}"

    def is_named() -> bool:
        found = device.findings().drift
        return bool(found and any(each.figure == condition.figure for each in found.changes))

    began, app.condition = app.progress(), condition.apply
    is_flagged, after = app.until(is_named, _PATIENCE_SECONDS), _asked()
    return app.progress(began), is_flagged and after.drifted, f'"{after.text}"'


def _catch(what: str, took: Progress, caught: bool, found: str) -> Row:
    target = f"within {MOST_SAMPLED_CALLS} sampled calls"
    return Row(what, target, f"{took}: {found}", caught and took.sampled <= MOST_SAMPLED_CALLS)


def _timing(what: str, took: Progress | None, seconds: int) -> Row:
    met = bool(took and took.seconds <= seconds and took.calls >= _KEPT_UP * _FAST * took.seconds)
    return Row(what, f"at most {seconds} s", str(took or "never"), met)
