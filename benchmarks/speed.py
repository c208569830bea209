"""`edge deploy --samples`, then `sdk.infer`, against what an expert gets by hand.

python -m benchmarks.speed [MODEL]... [--prepare] [--chart FILE]
"""

import argparse
import logging
import statistics
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import host_tools
import sdk
from benchmarks.chart import Mark, draw_chart
from benchmarks.peers.builds import PeerBuilds
from benchmarks.peers.runtimes import BASELINE, PEERS, Infer
from benchmarks.report import Row, at_least, markdown_table, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from sdk.bundle.manifest import Accuracy
from sdk.hardware.cpus import allowed_cpus

OURS = "edgeship"
TITLES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "minilm": "MiniLM",
    "dinov2-small": "DINOv2 small",
    "ppocr-cls": "PP-OCR classifier",
    "ppocr-det": "PP-OCR detector",
    "ppocr-rec": "PP-OCR recogniser",
    "detector": "YOLO-style detector",
    "fashion": "The example",
}
_TARGETS = {"resnet18": 2.8, "resnet50": 2.0, "minilm": 2.0, "ppocr-cls": 1.5}


@dataclass(frozen=True)
class Result:
    speedup: float
    accuracy: Accuracy

    @property
    def passed(self) -> bool:
        return self.accuracy.verdict == "passed"


@dataclass(frozen=True)
class Contest:
    model: str
    baseline_seconds: float
    winner: str
    # By peer, and ours. A peer that cannot convert or run the model is absent.
    results: Mapping[str, Result]
    # Ours against the fastest peer that passes, timed again as a pair.
    rival: str
    lead: float


def _options(peers: PeerBuilds) -> dict[str, Any]:
    """The same for every model."""
    return {"samples": peers.workload.samples, "shapes": peers.workload.shapes, "tflite": True}


def prepare(model: str) -> None:
    """Everything that is not timed, so that it can run while the computer is busy."""
    with scratch_home() as folder:
        peers = PeerBuilds(model, folder)
        for peer in PEERS:
            peers.result(peer)
        built = host_tools.build(peers.workload.path, folder / "model.edge", **_options(peers))
    for each in built.variants:
        _say(f"{model}: {each.variant} {each.verdict} {each.reason or ''} {' '.join(each.notes)}")


def contest(model: str) -> Contest:
    with scratch_home() as folder:
        peers = PeerBuilds(model, folder)
        accuracies: dict[str, Accuracy] = {}
        for peer in PEERS:
            built = peers.result(peer)
            if built.accuracy is None:
                _say(f"{model}: {peer} fails: {built.failure}")
            else:
                accuracies[peer] = built.accuracy
        [device] = host_tools.deploy(peers.workload.path, name=model, **_options(peers)).devices
        for each in device.candidates:
            _say(f"{model}: {each}")
        if (won := device.selected) is None:
            sys.exit(f"{model} is {device.state}: {device.reason}")
        contestants = {peer: _at_its_best(peers, peer) for peer in accuracies}
        contestants[OURS] = partial(sdk.infer, model)  # type: ignore[assignment]
        accuracies[OURS] = peers.accuracy(contestants[OURS])
        calls = {name: partial(infer, peers.workload.feeds) for name, infer in contestants.items()}
        timings = time_interleaved(calls, BASELINE, rounds=11)
        results = {name: Result(timings[name].speedup, accuracies[name]) for name in calls}
        passing = (name for name in results if name != OURS and results[name].passed)
        rival = max(passing, key=lambda name: results[name].speedup)
        lead = time_interleaved({rival: calls[rival], OURS: calls[OURS]}, rounds=21)[OURS].speedup
    winner = f"{won.variant} on {won.runtime}"
    return Contest(model, timings[BASELINE].seconds, winner, results, rival, lead)


def _at_its_best(peers: PeerBuilds, peer: str) -> Infer:
    """With one thread or with all, whichever is faster. The baseline keeps its default."""
    if peer == BASELINE:
        return peers.open(peer, 0)
    opened = {str(threads): peers.open(peer, threads) for threads in {1, allowed_cpus()}}
    calls = {name: partial(infer, peers.workload.feeds) for name, infer in opened.items()}
    timings = time_interleaved(calls, rounds=3, turn_seconds=0.12)
    return opened[min(timings, key=lambda name: timings[name].seconds)]


def _cell(result: Result | None) -> str:
    if result is None:
        return "fails"
    accuracy = result.accuracy
    error = f"{accuracy.value:.1f} {'dB' if accuracy.measure == 'snr' else 'pt'}"
    speed = f"{result.speedup:.2f}x"
    return f"{speed}, {error}" if result.passed else f"~~{speed}~~, {error}"


def table(contests: list[Contest]) -> str:
    def row(title: str, name: str) -> list[str]:
        return [title, *(_cell(each.results.get(name)) for each in contests)]

    rows = [
        ["Baseline", *(f"{1000 * each.baseline_seconds:.2f} ms" for each in contests)],
        *(row(peer.title, name) for name, peer in PEERS.items() if name != BASELINE),
        row("**edgeship**", OURS),
        ["Its choice", *(each.winner for each in contests)],
    ]
    return markdown_table(["", *(TITLES[each.model] for each in contests)], rows)


def targets(contests: list[Contest]) -> Iterator[Row]:
    mean = statistics.geometric_mean(each.results[OURS].speedup for each in contests)
    yield at_least(f"Geometric mean over {len(contests)} models", mean, 2)
    passing = sum(each.results[OURS].passed for each in contests)
    yield at_least("Models inside the accuracy limit", passing, len(contests), "{:.0f}")
    for each in contests:
        if each.model in _TARGETS:
            yield at_least(TITLES[each.model], each.results[OURS].speedup, _TARGETS[each.model])
    for each in contests:
        plain_int8 = each.results.get("tuned")
        floor = 0.95 if plain_int8 and plain_int8.passed else 1.0
        yield at_least(f"{TITLES[each.model]} against {PEERS[each.rival].title}", each.lead, floor)


def _marks(contests: list[Contest]) -> dict[str, list[Mark]]:
    return {
        TITLES[each.model]: [
            Mark(result.speedup, result.passed, is_ours=name == OURS)
            for name, result in each.results.items()
            if name != BASELINE
        ]
        for each in contests
    }


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(TITLES))
    parser.add_argument("--prepare", action="store_true", help=prepare.__doc__)
    parser.add_argument("--chart", type=Path, help="draw the results in this file")
    arguments = parser.parse_args()
    models = arguments.models or list(TITLES)
    if unknown := set(models) - set(TITLES):
        parser.error(f"There is no model {unknown.pop()!r}. Choose from: {', '.join(TITLES)}.")
    logging.disable()  # The loaded models would remark on their stores' removal.
    if arguments.prepare:
        for model in models:
            prepare(model)
        return 0
    contests = []
    for model in models:
        contests.append(contest(model))
        _say(repr(contests[-1]))
    print(f"{table(contests)}\n")
    if arguments.chart:
        draw_chart(_marks(contests), arguments.chart)
    return 0 if print_report("Speed", targets(contests)) else 1


if __name__ == "__main__":
    sys.exit(main())
