"""Benchmark models that come as PyTorch weights, exported as their users would export them."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.models.cache import from_hub
from sdk.errors import UnavailableError
from sdk.interface import Tensors


class _Block(nn.Module):  # type: ignore[misc]
    """A residual block. `layers` gives each convolution's output channels, kernel and stride."""

    def __init__(self, inputs: int, layers: list[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, channels = len(layers), inputs
        for index, (outputs, kernel, stride) in enumerate(layers, 1):
            convolve = nn.Conv2d(channels, outputs, kernel, stride, kernel // 2, bias=False)
            self.add_module(f"conv{index}", convolve)
            self.add_module(f"bn{index}", nn.BatchNorm2d(outputs))
            channels = outputs
        self.outputs, self.downsample = channels, nn.Sequential()
        if channels != inputs:
            stride = max(stride for _, _, stride in layers)
            self.downsample.append(nn.Conv2d(inputs, channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index in range(1, self.depth + 1):
            y = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(y))
            y = torch.relu(y + self.downsample(x) if index == self.depth else y)
        return y


def resnet(depth: int) -> nn.Sequential:
    """ResNet-18 or ResNet-50 with timm's ImageNet weights, whose names the layers take."""
    network, channels = nn.Sequential(), 64
    network.conv1 = nn.Conv2d(3, channels, 7, 2, 3, bias=False)
    network.bn1 = nn.BatchNorm2d(channels)
    network.relu = nn.ReLU()
    network.maxpool = nn.MaxPool2d(3, 2, 1)
    for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        width, blocks = 64 << stage, nn.Sequential()
        for index in range(count):
            stride = 2 if stage and not index else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            blocks.append(_Block(channels, basic if depth == 18 else bottleneck))
            channels = blocks[-1].outputs
        network.add_module(f"layer{stage + 1}", blocks)
    network.pool = nn.AdaptiveAvgPool2d(1)
    network.flatten = nn.Flatten()
    network.fc = nn.Linear(channels, 1000)
    network.load_state_dict(load_file(from_hub(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return network.eval()


class _Pretrained(nn.Module):  # type: ignore[misc]
    """A Transformers model with positional inputs and the chosen outputs."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def export_pretrained(
    repository: str, loader: str, path: Path, feeds: Tensors, outputs: list[str]
) -> None:
    try:
        import transformers
    except ImportError as cause:
        raise UnavailableError(f"{repository} needs: pip install transformers") from cause

    model = getattr(transformers, loader).from_pretrained(repository, attn_implementation="eager")
    export(_Pretrained(model, list(feeds), outputs).eval(), path, feeds, outputs)


def export(network: nn.Module, path: Path, feeds: Tensors, outputs: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            tuple(torch.from_numpy(array[:1]) for array in feeds.values()),
            path,
            input_names=list(feeds),
            output_names=outputs,
            dynamic_axes={name: {0: "N"} for name in (*feeds, *outputs)},
            opset_version=17,
            dynamo=False,
        )
