"""What an update costs on the link after a real fine-tune of every layer.

The model is ResNet-18 (11 million weights), taken from ImageNet to Fashion-MNIST. Its second
version then learns from images that the first never saw. Sizes are of the model file alone.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.models import EXAMPLES
from benchmarks.models.cache import cached
from benchmarks.report import Row, at_least, at_most, print_report, time_interleaved
from host_tools.artifacts.spans import matching_spans
from host_tools.converters.base import ConverterInput
from host_tools.converters.int8.static import to_static_int8
from host_tools.graph.files.loading import load_model
from host_tools.graph.specs import input_specs, output_specs
from sdk.base.files import sha256_of_file
from sdk.base.text import format_size
from sdk.hardware.targets import TARGETS
from sdk.transfer.codec import decode, encode

_FIRST_IMAGES, _FIRST_RATE = 5_000, 1e-3
_MORE_IMAGES, _MORE_RATE = 8_000, 3e-4


@dataclass(frozen=True)
class FineTunedPair:
    before: Path
    after: Path
    # Labelled test images, for `edge deploy --samples`.
    samples: Path
    # Percentages of all 10,000 test images.
    accuracy_before: float
    accuracy_after: float


def fine_tuned_pair() -> FineTunedPair:
    """Both versions, trained on first use. Needs Debian's dataset-fashion-mnist."""
    folder = cached("fine-tuned", _train_pair)
    accuracies = json.loads((folder / "accuracies.json").read_text())
    return FineTunedPair(
        folder / "before.onnx", folder / "after.onnx", EXAMPLES / "fashion.npz", *accuracies
    )


def _train_pair(folder: Path) -> None:
    import torch

    from benchmarks.models.pytorch import resnet
    from examples.train_fashion import CLASS_NAMES, accuracy, export, read_split, train

    torch.manual_seed(0)
    network = resnet(18)
    # The padding keeps the last feature map at 2x2. At 1x1, eight of nine weights there would
    # never learn, and the delta would look smaller than it is.
    grey = torch.nn.Conv2d(1, 64, 7, stride=2, padding=6, bias=False)
    grey.weight.data = network.conv1.weight.detach().sum(1, keepdim=True)
    network.conv1, network.fc = grey, torch.nn.Linear(512, len(CLASS_NAMES))

    (images, labels), test, accuracies = read_split("train"), read_split("t10k"), []
    for name, part, rate in (
        ("before", slice(_FIRST_IMAGES), _FIRST_RATE),
        ("after", slice(-_MORE_IMAGES, None), _MORE_RATE),
    ):
        train(network, images[part], labels[part], rate)
        accuracies.append(accuracy(network, *test))
        export(network, folder / f"{name}.onnx")
    (folder / "accuracies.json").write_text(json.dumps(accuracies))


def _static_int8(model: Path, samples: Path, folder: Path) -> Path:
    """Quantized as for an Arm board, whose weights use all eight bits and so change the most."""
    graph = load_model(model)
    with np.load(samples) as arrays:
        calibration = [{"image": image[None]} for image in arrays["image"][:64]]
    folder.mkdir()
    specs = input_specs(graph), output_specs(graph)
    return to_static_int8(
        ConverterInput(model, *specs, calibration, calibration, TARGETS["rpi"], folder)
    ).path


def _delta_bytes(new: Path, base: Path, folder: Path) -> int:
    encode(new, folder / "delta", base, matching_spans(new, base))
    decode(folder / "delta", folder / "decoded", new.stat().st_size, base)
    if sha256_of_file(folder / "decoded") != sha256_of_file(new):
        raise SystemExit(f"The delta does not give {new} back.")
    return (folder / "delta").stat().st_size


def patch_from_bytes(new: Path, base: Path) -> int:
    """The size of the zstd program's patch, at its highest level and with its advised settings."""
    command = ["zstd", "-qq", "--stdout", "--ultra", "-22", "--single-thread", "--long=27"]
    return min(
        len(subprocess.check_output([*command, *tuning, f"--patch-from={base}", new]))
        for tuning in ([], ["--zstd=targetLength=4096,chainLog=28"])
    )


def _rows(pair: FineTunedPair, folder: Path) -> Iterator[Row]:
    before, after = pair.accuracy_before, pair.accuracy_after
    yield Row("Accuracy, before and after", "a gain", f"{before}% and {after}%", after > before)

    full = pair.after.stat().st_size
    base = _static_int8(pair.before, pair.samples, folder / "before")
    new = _static_int8(pair.after, pair.samples, folder / "after")
    delta, patch = _delta_bytes(new, base, folder), patch_from_bytes(new, base)
    what = f"int8 delta ({format_size(delta)})"
    yield at_most(f"{what} against the fp32 file", delta / full, 0.1, "{:.1%}")
    peer = f"`zstd --patch-from` ({format_size(patch)})"
    yield Row(f"{what} against {peer}", "under 100%", f"{delta / patch:.1%}", delta < patch)
    share = _delta_bytes(pair.after, pair.before, folder) / full
    yield Row("fp32 delta against the fp32 file", "", f"{share:.1%}")

    calls = {"compress": lambda: encode(pair.after, folder / "compressed")}
    seconds = time_interleaved(calls, rounds=5)["compress"].seconds
    yield at_least("Compression without a base", full / 1e6 / seconds, 150, "{:.0f} MB/s")


def main() -> int:
    if not shutil.which("zstd"):
        raise SystemExit("The zstd program is missing. Run: apt install zstd")
    with tempfile.TemporaryDirectory() as folder:
        rows = _rows(fine_tuned_pair(), Path(folder))
        return 0 if print_report("An update after a fine-tune", rows) else 1


if __name__ == "__main__":
    sys.exit(main())
