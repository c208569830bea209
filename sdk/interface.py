"""What an app relies on: a model's tensors, preprocessing and class names."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Dict, Literal, Optional, Tuple, Union

from msgspec import Struct
from msgspec.structs import replace

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:  # The agent's supervisor reads interfaces, and must not load numpy.
    Array = Any

Tensors = Dict[str, Array]
Dimension = Union[int, str]
Activation = Literal["none", "sigmoid", "softmax"]

_NAMED_INPUTS, _LONGEST_NAME, _SHOWN_VALUES = 3, 32, 8


class TensorSpec(Struct, frozen=True):
    """One input or output.

    `dtype` is a numpy name such as "float32", or "str". A dimension that may vary is a string: its
    name in the model, or "?". `shape` is None when even the rank is unknown.
    """

    name: str
    dtype: str
    shape: Optional[Tuple[Dimension, ...]]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {format_shape(self.shape)}"


class FreeSides(Struct, frozen=True):
    """Which sides of the model's input follow the frame, and the lengths that they may have."""

    height: bool
    width: bool
    multiple: int
    least: int


class Preparation(Struct, frozen=True):
    """The preprocessing that turns an image into the tensor named `input`.

    The image is resized as `fit` says, and each pixel then becomes `(pixel * scale - mean) / std`.
    If `free` is set, the size follows the frame's, and `height` and `width` are the greatest.
    """

    input: str
    height: int
    width: int
    layout: Literal["nchw", "nhwc"]
    channels: Literal["rgb", "bgr", "grey"]
    fit: Literal["stretch", "crop", "letterbox"]
    scale: float
    mean: Tuple[float, ...]
    std: Tuple[float, ...]
    # With "crop", the share of the shorter side that is kept.
    crop_share: float = 1.0
    # With "letterbox", the pixel value of the padding.
    pad_value: int = 114
    free: Optional[FreeSides] = None
    # Shrinking averages all pixels, as Pillow does, rather than four, as OpenCV does. A crop must.
    antialias: bool = True

    @property
    def height_axis(self) -> int:
        """The input's axis for the height. The next one is for the width."""
        return 2 if self.layout == "nchw" else 1

    @property
    def free_axes(self) -> Tuple[Tuple[int, int, int], ...]:
        """Each axis of the input that follows the frame, with its least and greatest size."""
        if self.free is None:
            return ()
        sides = enumerate(((self.free.height, self.height), (self.free.width, self.width)))
        return tuple(
            (self.height_axis + side, self.free.least, most)
            for side, (is_free, most) in sides
            if is_free
        )

    def for_frame(self, height: int, width: int) -> Preparation:
        """Return the preprocessing, with a fixed size, that a frame of this size gets."""
        free = self.free
        if free is None:
            return self
        down, across = self.height / height, self.width / width
        ratio = (
            min(1, down, across) if free.height and free.width else down if free.width else across
        )
        # A letterbox rounds a side up to the multiple, and a crop rounds it down.
        bias = {"letterbox": 1 - 1e-6, "crop": 1e-6, "stretch": 0.5}[self.fit]

        def side(length: int, most: int) -> int:
            whole = math.floor(length * ratio / free.multiple + bias) * free.multiple
            return min(most, max(free.least, whole))

        return replace(
            self,
            height=side(height, self.height) if free.height else self.height,
            width=side(width, self.width) if free.width else self.width,
            free=None,
        )

    def __str__(self) -> str:
        size, free = f"{self.width}x{self.height}", self.free
        if free is not None:
            steps = f" in steps of {free.multiple}" if free.multiple > 1 else ""
            if free.height and free.width:
                size = f"sides of {free.least} to {self.width}{steps}"
            elif free.width:
                size = (
                    f"a height of {self.height} and a width of {free.least} to {self.width}{steps}"
                )
            else:
                size = (
                    f"a width of {self.width} and a height of {free.least} to {self.height}{steps}"
                )
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return (
            f"{self.fit} to {size}, {self.channels}, {self.layout}, "
            f"scale {self.scale:.6g}, mean {mean}, std {std}"
        )


class StateTensor(Struct, frozen=True):
    """An `output` of one call that is the `input` of the next. It starts as zeros of `shape`."""

    output: str
    input: str
    shape: Tuple[int, ...]
    # Axes that take their size from the first call, as (axis, another input, that input's axis).
    follows: Tuple[Tuple[int, str, int], ...] = ()

    def __str__(self) -> str:
        return f"{self.output}={self.input}"


class PinnedInput(Struct, frozen=True):
    """An input of the original model that `--set` made a constant."""

    name: str
    dtype: str
    shape: Tuple[int, ...]
    # All its values, in row-major order.
    values: Tuple[Union[bool, int, float, str], ...]

    @property
    def spec(self) -> TensorSpec:
        """The input's name, type and shape."""
        return TensorSpec(self.name, self.dtype, self.shape)

    def __str__(self) -> str:
        shown = ",".join(map(str, self.values[:_SHOWN_VALUES]))
        return f"{self.name}={shown}{',...' if len(self.values) > _SHOWN_VALUES else ''}"


class Table(Struct, frozen=True):
    """An output that has one row for each box, in each image of its batch."""

    output: str
    columns_first: bool = False

    def read(self, answer: Tensors) -> Array:
        """Return the output with the shape (images, rows, columns)."""
        values = answer[self.output]
        values = values[None] if values.ndim == 2 else values
        return values.swapaxes(1, 2) if self.columns_first else values


class Listing(Struct, frozen=True):
    """The outputs that give each chosen box its score and class number, as an SSD's do."""

    scores: str
    classes: str
    # The output that says how many rows are filled in.
    count: Optional[str] = None
    # The class that the number 0 stands for. It is 1 if the names begin with the background.
    first_class: int = 0


class Masks(Struct, frozen=True):
    """The output with the prototypes that a row's last columns mix into its mask."""

    output: str
    channels_last: bool = False


class Keypoints(Struct, frozen=True):
    """A row's last columns are points of `values` numbers each: x, y and perhaps a score."""

    values: int
    normalised: bool = False


class Head(Struct, frozen=True, omit_defaults=True):
    """The layout of a detector's outputs."""

    boxes: Table
    # x1, y1, x2, y2, rather than the centre and the size.
    corners: bool
    # The number of columns of class scores. 0 where each row has one score and a class number:
    # such a head has chosen its boxes already, and lists them in no fixed order.
    classes: int
    objectness: bool = False
    # Columns after the scores, such as mask coefficients or keypoints.
    extras: int = 0
    # Where the class scores are an output of their own. Any after the first are narrower ones for
    # the same boxes, such as the best score of each, which a final TopK reads.
    scores: Tuple[Table, ...] = ()
    listing: Optional[Listing] = None
    # What turns the class scores into probabilities, and the column that means no object.
    activation: Activation = "none"
    background: Optional[int] = None
    # Each object gets one row, as from DETR's queries, so there is nothing to suppress.
    one_to_one: bool = False
    y_first: bool = False
    # The boxes are in shares of the input's width and height, rather than in its pixels.
    normalised: bool = False
    masks: Optional[Masks] = None
    keypoints: Optional[Keypoints] = None

    @property
    def outputs(self) -> Tuple[str, ...]:
        """The outputs that hold the boxes, their scores and their classes."""
        tables = tuple(table.output for table in (self.boxes, *self.scores))
        listing = self.listing
        listed = (listing.scores, listing.classes, listing.count) if listing else ()
        return (*tables, *filter(None, listed))

    def __str__(self) -> str:
        box = "a box's corners" if self.corners else "a box's centre and size"
        parts = [box + " with y first" * self.y_first + " from 0 to 1" * self.normalised]
        parts += ["objectness"] if self.objectness else []
        kind = "scores" if self.activation == "none" else f"logits for a {self.activation}"
        parts += [f"class {kind} ({self.classes})" if self.classes else "a score, a class number"]
        rest = "masks" if self.masks else "keypoints" if self.keypoints else "other values"
        parts += [f"{rest} ({self.extras})"] if self.extras else []
        named = self.outputs[: 3 if self.listing else 2]
        return f"{' and '.join(map(repr, named))} as {', '.join(parts)}"


class Scores(Struct, frozen=True):
    """The layout of a classifier's output. Times `scale`, `activation` gives probabilities."""

    output: str
    activation: Activation
    scale: float = 1.0

    def __str__(self) -> str:
        kind = "probabilities" if self.activation == "none" else f"logits for a {self.activation}"
        return f"{self.output!r} as {kind}"


class Interface(Struct, frozen=True):
    inputs: Tuple[TensorSpec, ...]
    outputs: Tuple[TensorSpec, ...]
    preparation: Optional[Preparation] = None
    class_names: Tuple[str, ...] = ()
    state: Tuple[StateTensor, ...] = ()
    # How `detect` and `classify` read the outputs, or else why they cannot. A bundle of the first
    # release has none of the three.
    head: Optional[Head] = None
    scores: Optional[Scores] = None
    unknown_layout: Optional[str] = None
    # These are not among `inputs`.
    pinned: Tuple[PinnedInput, ...] = ()

    @property
    def plain_inputs(self) -> Tuple[TensorSpec, ...]:
        """The inputs that are not state."""
        state = {each.input for each in self.state}
        return tuple(spec for spec in self.inputs if spec.name not in state)

    @property
    def plain_outputs(self) -> Tuple[TensorSpec, ...]:
        """The outputs that are not state, or all of them if the state is the whole answer."""
        state = {each.output for each in self.state}
        return tuple(spec for spec in self.outputs if spec.name not in state) or self.outputs

    @property
    def hidden_outputs(self) -> set[str]:
        """The names of the outputs that only carry the state."""
        return {each.output for each in self.state} - {spec.name for spec in self.plain_outputs}


def shape_fits(shape: Tuple[int, ...], wanted: Optional[Tuple[Dimension, ...]]) -> bool:
    """Whether an array of that `shape` can be a tensor whose spec has the shape `wanted`."""
    return wanted is None or (
        len(shape) == len(wanted)
        and all(isinstance(want, str) or want == size for want, size in zip(wanted, shape))
    )


def format_shape(shape: Optional[Tuple[Dimension, ...]]) -> str:
    return "(any shape)" if shape is None else f"({', '.join(map(str, shape))})"


def describe_sizes(feeds: Tensors) -> str:
    """Describe the inputs' sizes briefly enough for a report, as in "images 1x3x320x320"."""
    sized = [(name, array.shape) for name, array in feeds.items() if array.shape]
    named = (f"{name[:_LONGEST_NAME]} {'x'.join(map(str, shape))}" for name, shape in sized)
    rest = len(sized[_NAMED_INPUTS:])
    text = ", ".join(list(named)[:_NAMED_INPUTS]) or "single numbers"
    return f"{text} and {rest} more" if rest else text
