"""Later versions of two classifiers and of the detector: fine-tuned or broken."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.models import EXAMPLES, MODELS, detector
from benchmarks.models.cache import cached
from benchmarks.models.samples import turned_lines

if TYPE_CHECKING:
    from torch import nn

CLASSIFIER = EXAMPLES / "fashion.onnx"
_CLASSES, _IMAGES, _STEPS, _RATE = 10, 8_000, 100, 3e-4
# The last layer of the PP-OCR classifier: its input, its weights and its bias.
_FEATURES, _WEIGHTS, _BIAS = "reshape2_0.tmp_0", "fc_0.w_0", "fc_0.b_0"


def fine_tuned_classifier() -> Path:
    """Every layer learns further. Needs PyTorch and Debian's dataset-fashion-mnist."""

    def make(folder: Path) -> None:
        from examples.train_fashion import FashionNet, export, read_split, train

        network, (images, labels) = FashionNet(), read_split("train")
        _load(network, CLASSIFIER, (1, 1, 28, 28))
        train(network, images[-_IMAGES:], labels[-_IMAGES:], _RATE)
        export(network, folder / "model.onnx")

    return cached("fine-tuned-classifier", make) / "model.onnx"


def fine_tuned_detector() -> Path:
    def make(folder: Path) -> None:
        from benchmarks.models.detector_training import Detector, export, train

        network = Detector()
        _load(network, detector.MODEL, (1, 3, detector.SIDE, detector.SIDE))
        train(network, _STEPS, _RATE)
        export(network, folder / "model.onnx")

    return cached("fine-tuned-detector", make) / "model.onnx"


def fine_tuned_text_classifier() -> Path:
    """The last layer of the PP-OCR classifier learns further, on rendered lines of text."""

    def make(folder: Path) -> None:
        import onnxruntime

        model, (pixels, labels) = onnx.load(MODELS["ppocr-cls"]().path), turned_lines(400, 192, 99)
        model.graph.output.add(name=_FEATURES)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        model.graph.output.pop()
        lines = pixels.transpose(0, 3, 1, 2) / np.float32(127.5) - 1
        (features,) = session.run([_FEATURES], {"x": lines})
        stored = _stored(model)
        weights, bias = (numpy_helper.to_array(stored[name]) for name in (_WEIGHTS, _BIAS))
        for _ in range(_STEPS):
            odds = np.exp(features @ weights + bias)
            errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(2)[labels]) / len(labels)
            weights, bias = weights - features.T @ errors, bias - errors.sum(axis=0)
        for name, values in ((_WEIGHTS, weights), (_BIAS, bias)):
            stored[name].CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))
        onnx.save(model, folder / "model.onnx")

    return cached("fine-tuned-text-classifier", make) / "model.onnx"


def shifted(source: Path, path: Path) -> Path:
    """Each class gets the score of the one before, as after training on misnumbered labels."""
    model = onnx.load(source)
    axis = -1 if _WEIGHTS in _stored(model) else 0
    for tensor in _class_weights(model):
        moved = np.roll(numpy_helper.to_array(tensor), 1, axis)
        tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, path)
    return path


def blind(source: Path, path: Path) -> Path:
    """A detector whose boxes are as before, and whose scores are all near zero."""
    model = onnx.load(source)
    for tensor in _class_weights(model):
        if len(tensor.dims) == 1:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor) - 20, tensor.name)
            )
    onnx.save(model, path)
    return path


def _class_weights(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    stored = _stored(model)
    if _WEIGHTS in stored:
        return [stored[_WEIGHTS], stored[_BIAS]]
    return [tensor for tensor in model.graph.initializer if tensor.dims[:1] == [_CLASSES]]


def _stored(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The tensors of the Constant nodes, where PP-OCR keeps its weights."""
    return {x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"}


def _load(network: "nn.Module", path: Path, shape: tuple[int, ...]) -> None:
    """Give the network an export's weights, into which the export has folded each batch norm."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for module in list(network.modules()):
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_pre_hook(lambda layer, _: layers.append(layer))
        for name, child in module.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(module, name, nn.Identity())
    network(torch.zeros(shape))
    graph = onnx.load(path).graph
    stored = {each.name: torch.tensor(numpy_helper.to_array(each)) for each in graph.initializer}
    nodes = [x for x in graph.node if x.op_type in ("Conv", "Gemm") and len(x.input) == 3]
    for layer, node in zip(layers, nodes, strict=True):
        layer.weight, layer.bias = (nn.Parameter(stored[name]) for name in node.input[1:])
