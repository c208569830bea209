"""The reports that `inspect` returns. Their fields are the JSON of `edge inspect`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from host_tools.builder.summary import Build
from sdk.interface import Dimension, TensorSpec

# The row for weights that no operator works on.
UNREAD = "(other weights)"
# The most elements that a weight may have for its content to be listed.
SHOWN_VALUES = 8


@dataclass(frozen=True)
class OperatorRow:
    operator: str
    count: int
    # A weight that several operators share is counted for the first of them.
    weight_bytes: int
    multiply_adds: int
    # How many of `count` work on integer weights or integer data.
    quantized: int


@dataclass(frozen=True)
class Totals:
    operators: int
    parameters: int
    weight_bytes: int
    # The count for one run. A batch size that may vary counts as 1.
    multiply_adds: int
    # Operators whose multiply-adds are missing from the total, because a size is unknown.
    uncounted: int


@dataclass(frozen=True)
class Quantization:
    """`real = (stored - zero_point) * scale`, with one of each for every index of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None


@dataclass(frozen=True)
class TensorDetail:
    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None
    is_weight: bool
    # The content of a weight with only a few elements, such as a Reshape's target.
    values: tuple[object, ...] | None
    quantization: Quantization | None


@dataclass(frozen=True)
class NodeDetail:
    name: str
    operator: str
    # The body or function that holds the node, or None in the main graph.
    inside: str | None
    attributes: dict[str, object]
    # None stands for an optional input or output that is left out.
    inputs: tuple[TensorDetail | None, ...]
    outputs: tuple[TensorDetail | None, ...]


@dataclass(frozen=True)
class Obstacle:
    # What the obstacle blocks: "onnxruntime", "tensorrt", "tflite" or "edgetpu".
    runtime: str
    reason: str


@dataclass(frozen=True)
class TargetCheck:
    target: str
    obstacles: tuple[Obstacle, ...]
    # What cannot be told from this file.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelReport:
    format: Literal["onnx", "tflite"]
    # The size in bytes, including external weights.
    size: int
    producer: str
    # The opset of each domain, where "ai.onnx" is the standard one. It is empty for TFLite.
    opsets: dict[str, int]
    ir_version: int | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: dict[str, str]
    operators: tuple[OperatorRow, ...]
    totals: Totals
    weight_bytes_by_type: dict[str, int]
    nodes: tuple[NodeDetail, ...] | None
    on_target: TargetCheck | None = None


@dataclass(frozen=True)
class BundleReport(Build):
    format: Literal["bundle"]
    size: int
    # The fingerprint of the key that signed the bundle. Each device decides whether to trust it.
    signer: str
    metadata: dict[str, str]
    # The version of each tool that built the bundle.
    tools: dict[str, str]
    # The variant that `contents` describes. It is empty in the outline of several models.
    variant: str
    # This is None if `inspect` cannot look inside a file of that variant's format.
    contents: ModelReport | None
    on_target: TargetCheck | None
    members: tuple["BundleReport", ...] = field(default=(), kw_only=True)


class OperatorTally:
    """Adds up a model's operators, weights and multiply-adds, by operator."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.weight_bytes: Counter[str] = Counter()
        self.multiply_adds: Counter[str] = Counter()
        self.quantized: Counter[str] = Counter()
        self.bytes_by_type: Counter[str] = Counter()
        self.parameters = 0
        self.uncounted = 0

    def add_weight(self, operator: str, dtype: str, size: int, parameters: int) -> None:
        self.weight_bytes[operator] += size
        self.bytes_by_type[dtype] += size
        self.parameters += parameters

    def rows(self) -> tuple[OperatorRow, ...]:
        names = sorted(self.counts | self.weight_bytes, key=lambda name: (-self.counts[name], name))
        columns = (self.counts, self.weight_bytes, self.multiply_adds, self.quantized)
        return tuple(OperatorRow(name, *(column[name] for column in columns)) for name in names)

    def totals(self) -> Totals:
        return Totals(
            self.counts.total(),
            self.parameters,
            self.weight_bytes.total(),
            self.multiply_adds.total(),
            self.uncounted,
        )
