"""Train the example classifier, and write fashion.onnx and fashion.npz beside this script.

Needs PyTorch and Fashion-MNIST (on Debian or Ubuntu: apt install dataset-fashion-mnist).
"""

from __future__ import annotations

import argparse
import gzip
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

DATA = Path("/usr/share/datasets/fashion-mnist")
CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
SAMPLES = 2000
BATCH = 64


class FashionNet(nn.Sequential):
    """Four convolutions and a linear layer: only operators that an Edge TPU has."""

    def __init__(self, width: int = 32) -> None:
        super().__init__(
            *_convolution(1, width),
            nn.MaxPool2d(2),
            *_convolution(width, 2 * width),
            nn.MaxPool2d(2),
            *_convolution(2 * width, 3 * width),
            *_convolution(3 * width, 3 * width),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(3 * width, len(CLASS_NAMES)),
        )


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    convolve = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolve, nn.BatchNorm2d(outputs), nn.ReLU()]


def read_split(split: str, folder: Path = DATA) -> tuple[Tensor, Tensor]:
    """The images (N, 1, 28, 28), in 0..1, and the labels of "train" or "t10k"."""

    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def train(network: nn.Module, images: Tensor, labels: Tensor, rate: float) -> None:
    """One pass over the images, changing every layer."""
    batches = torch.randperm(len(images)).split(BATCH)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    network.train()
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    network.eval()


def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    """The percentage of right answers."""
    with torch.no_grad():
        answers = torch.cat([network(batch).argmax(1) for batch in images.split(BATCH)])
    return 100 * int((answers == labels).sum()) / len(labels)


def export(network: nn.Module, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            network,
            (torch.zeros(1, 1, 28, 28),),
            path,
            input_names=["image"],
            output_names=["scores"],
            dynamic_axes={"image": {0: "N"}, "scores": {0: "N"}},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load(path)
    # Old enough for the ONNX Runtime of a JetPack 5 board.
    model.ir_version = 8
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(CLASS_NAMES)))})
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="folder of the four .gz files")
    data = parser.parse_args().data
    if not data.is_dir():
        parser.error(f"{data} is missing. Install dataset-fashion-mnist, or give --data.")

    torch.manual_seed(0)
    network = FashionNet().to(memory_format=torch.channels_last)
    train(network, *read_split("train", data), rate=6e-3)
    images, labels = read_split("t10k", data)
    print(f"{accuracy(network, images, labels):.2f}% of {len(labels)} test images are right")

    here = Path(__file__).parent
    export(network, here / "fashion.onnx")
    np.savez_compressed(
        here / "fashion.npz", image=images[:SAMPLES].numpy(), labels=labels[:SAMPLES].numpy()
    )


if __name__ == "__main__":
    main()
