"""Train the benchmarks' detector, and write detector.onnx beside this script.

`python -m benchmarks.models.detector_training` takes about five minutes on one core. It needs
PyTorch and Fashion-MNIST (on Debian or Ubuntu: apt install dataset-fashion-mnist).

The network has the shape of a small YOLOv8: split-and-join blocks with SiLU, an anchor-free head
at two scales that predicts a distribution for each side of a box, and one output of
(1, 4 + classes, cells) that holds boxes in pixels beside scores in 0..1.
"""

import argparse
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.detector import MODEL, SIDE
from benchmarks.models.detector_scenes import Scenes
from examples.train_fashion import CLASS_NAMES
from sdk.interface import Array

_STRIDES, _BINS = (8, 16), 8
# A convolutional network serves any size, so it learns on small scenes, which are quicker.
_TRAINING_SIDE, _BATCH, _STEPS = 96, 16, 2200
# Items with a side longer than this belong to the coarser scale.
_COARSE_FROM = 42


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolve = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolve, nn.BatchNorm2d(outputs), nn.SiLU())


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = _convolution(inputs, outputs, 1)
        self.residual = nn.Sequential(_convolution(half, half), _convolution(half, half))
        self.leave = _convolution(3 * half, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        both = self.enter(x)
        first, second = both.split(both.shape[1] // 2, 1)
        return self.leave(torch.cat([first, second, second + self.residual(second)], 1))


class _Head(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        scores = nn.Conv2d(48, len(CLASS_NAMES), 1)
        nn.init.constant_(scores.get_parameter("bias"), -5)  # Nearly every cell is empty.
        self.sides = nn.Sequential(_convolution(inputs, 32), nn.Conv2d(32, 4 * _BINS, 1))
        self.scores = nn.Sequential(_convolution(inputs, 48), scores)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.sides(x), self.scores(x)], 1).flatten(2)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            _convolution(3, 16, stride=2),
            _convolution(16, 32, stride=2),
            _Block(32, 32),
            _convolution(32, 64, stride=2),
            _Block(64, 64),
        )
        self.coarse = nn.Sequential(_convolution(64, 96, stride=2), _Block(96, 96))
        self.neck = _Block(64 + 96, 64)
        self.fine_head, self.coarse_head = _Head(64), _Head(96)

    def logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Of the sides, (N, 4, bins, cells), and of the classes, (N, classes, cells)."""
        fine = self.fine(images)
        coarse = self.coarse(fine)
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        cells = torch.cat([self.fine_head(fine), self.coarse_head(coarse)], 2)
        sides, scores = cells.split([4 * _BINS, len(CLASS_NAMES)], 1)
        return sides.reshape(len(images), 4, _BINS, -1), scores

    def forward(self, images: Tensor) -> Tensor:
        sides, scores = self.logits(images)
        low, high = _corners(sides, *_grid(SIDE))
        return torch.cat([(low + high) / 2, high - low, scores.sigmoid()], 1)


def _grid(side: int) -> tuple[Tensor, Tensor]:
    """The centre of each cell in pixels, (2, cells), and its stride, (cells,)."""
    cells = [
        (x + stride / 2, y + stride / 2, stride)
        for stride in _STRIDES
        for y in range(0, side, stride)
        for x in range(0, side, stride)
    ]
    x, y, strides = zip(*cells, strict=True)
    return torch.tensor([x, y]), torch.tensor(strides, dtype=torch.float32)


def _corners(sides: Tensor, centres: Tensor, strides: Tensor) -> tuple[Tensor, Tensor]:
    bins = torch.arange(_BINS, dtype=torch.float32).reshape(1, _BINS, 1, 1)
    reach = functional.conv2d(sides.transpose(1, 2).softmax(1), bins).flatten(1, 2) * strides
    before, after = reach.split([2, 2], 1)
    return centres - before, centres + after


def _assign(truths: list[Array], centres: Tensor, strides: Tensor) -> tuple[Tensor, Tensor]:
    """Which cells answer for an item, (N, cells), and the item of each, (N, cells, 5)."""
    items = nn.utils.rnn.pad_sequence([torch.tensor(rows) for rows in truths], batch_first=True)
    low, high = items[..., :2, None], items[..., 2:4, None]
    away = ((centres - (low + high) / 2).abs() / strides).amax(2)
    inside = ((centres > low) & (centres < high)).all(2)
    its_scale = ((high - low).amax(2) > _COARSE_FROM) == (strides == _STRIDES[1])
    away, nearest = away.masked_fill(~(inside & its_scale), torch.inf).min(1)
    return away < 1.25, items.gather(1, nearest[..., None].expand(-1, -1, 5))


def _loss(network: Detector, images: Array, truths: list[Array], *grid: Tensor) -> Tensor:
    sides, scores = network.logits(torch.tensor(images).to(memory_format=torch.channels_last))
    chosen, items = _assign(truths, *grid)
    items = items[chosen]
    boxes = torch.cat(_corners(sides, *grid), 1).transpose(1, 2)[chosen]

    shared = torch.minimum(boxes[:, 2:], items[:, 2:4]) - torch.maximum(boxes[:, :2], items[:, :2])
    shared = shared.clamp(min=0).prod(1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (items[:, 2:4] - items[:, :2]).prod(1)
    overlap = shared / (areas - shared)

    # A score learns how good its box is, so that the best box of an item survives suppression.
    wanted = torch.zeros_like(scores).transpose(1, 2)
    one_hot = functional.one_hot(items[:, 4].long(), len(CLASS_NAMES))
    wanted[chosen] = one_hot * overlap.detach()[:, None]
    naming = functional.binary_cross_entropy_with_logits(
        scores.transpose(1, 2), wanted, reduction="sum"
    )
    return naming / len(items) + 3 * (1 - overlap).mean()


def train(network: Detector, steps: int, rate: float = 6e-3) -> None:
    scenes, grid = Scenes("train", _TRAINING_SIDE, tries=8), _grid(_TRAINING_SIDE)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss = _loss(network, *scenes.draw(_BATCH), *grid)
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.2f}", flush=True)
    network.eval()


def export(network: Detector, path: Path = MODEL) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.zeros(1, 3, SIDE, SIDE),),
            path,
            input_names=["images"],
            output_names=["output0"],
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(CLASS_NAMES)))})
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=_STEPS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = Detector().to(memory_format=torch.channels_last)
    train(network, parser.parse_args().steps)
    export(network)


if __name__ == "__main__":
    main()
