"""Train a small PyTorch classifier, and put it on a device with one call.

    python examples/pytorch_to_device.py          # this computer
    python examples/pytorch_to_device.py cam-1    # an enrolled device

Apps there then call `sdk.infer("clothes", images)`. It needs the `[torch]` extra.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import host_tools
import sdk

TRAINING_SAMPLES = 1000


class Clothes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolve = nn.Conv2d(1, 16, 5, stride=2)
        self.classify = nn.Linear(16 * 12 * 12, 10)

    def forward(self, image: Tensor) -> Tensor:  # The deployed input takes this parameter's name.
        return self.classify(self.convolve(image).relu().flatten(1))


def trained(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = Clothes()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.003)
    for _ in range(10):
        for batch in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", nargs="?", default="local", help="an enrolled device's name")
    device = parser.parse_args().device

    with np.load(Path(__file__).with_name("fashion.npz")) as data:
        images, labels = torch.from_numpy(data["image"]), torch.from_numpy(data["labels"]).long()
    network = trained(images[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES])
    # Each variant's accuracy is judged on samples that the network has not seen.
    unseen = {"image": images[TRAINING_SAMPLES:], "labels": labels[TRAINING_SAMPLES:]}

    deployment = host_tools.deploy(
        network,
        name="clothes",
        devices=[device],
        example_inputs=images[:2],
        dynamic_axes={"image": [0]},
        samples={name: tensor.numpy() for name, tensor in unseen.items()},
    )
    [outcome] = deployment.devices
    if not deployment.succeeded:  # A device's refusal is a result, and raises nothing.
        sys.exit(f"{outcome.name}: {outcome.state}. {outcome.reason}")
    winner = outcome.selected
    print(f"{outcome.name} runs {winner.variant} on {winner.provider} in {winner.p50_ms:.3f} ms.")


if __name__ == "__main__":
    try:
        main()
    except sdk.EdgeError as error:
        sys.exit(str(error))
