import pytest

from host_tools.converters.edgetpu.check import Unmapped, unmapped_operators
from tests.host_tools.converters.tflite_models import tensor, write_tflite

IMAGE = (1, 8, 8, 6)


def x(shape=IMAGE, dtype="int8"):
    return tensor("x", shape, dtype)


def stored(shape, values=1, dtype="int8", **options):
    return tensor("stored", shape, dtype, values=values, **options)


def numbers(*values):
    return stored((len(values),), values, "int32")


def case(kind, inputs, reason, shape=IMAGE, **options):
    return pytest.param(kind, inputs, shape, options, reason, id=f"{kind}: {reason}")


def state(shape, dtype):
    made, values = tensor("state", shape, dtype)
    made.isVariable = True
    return made, values


def resize(old, new, reason):
    inputs = [x((1, old, old, 6)), numbers(new, new)]
    return case("RESIZE_BILINEAR", inputs, reason, (1, new, new, 6))


CONV = {"options": "Conv2DOptions"}
CASES = [
    case("CONV_2D", [x(), stored((6, 1, 1, 6))], None, version=3, **CONV),
    case("CONV_2D", [x(), stored((6, 1, 1, 6))], "version 6 is too new", version=6, **CONV),
    case("CONV_2D", [x(), stored((6, 1, 1, 6))], "dilation", dilationHFactor=2, **CONV),
    case("CONV_2D", [x(), stored((6, 1, 1, 3))], "groups", **CONV),
    case("CONV_2D", [x(), x((6, 1, 1, 6))], "last three dimensions", **CONV),
    case("CONV_2D", [x(), x((1, 1, 1, 6))], "not constant", **CONV),
    case("RELU", [x(dtype="float32")], "works on float32"),
    case("RELU", [x((-1, 8, 8, 6))], "not fixed"),
    case("HARD_SWISH", [x()], "no such operator"),
    case("BATCH_MATMUL", [x(), x()], "sometimes maps"),
    case("FULLY_CONNECTED", [x((1, 6)), stored((2, 6))], None, (1, 2)),
    case("FULLY_CONNECTED", [x((3, 6)), stored((2, 6))], "more than one row", (3, 2)),
    case("FULLY_CONNECTED", [x((1, 6)), stored((2, 6), scale=[1, 2])], "each channel", (1, 2)),
    case("SOFTMAX", [x((1, 16001))], "more than 16000", (1, 16001)),
    case("MAX_POOL_2D", [x()], "fused", options="Pool2DOptions", fusedActivationFunction=1),
    case("CONCATENATION", [x(), stored(IMAGE, 5, zero=5)], None),
    case("CONCATENATION", [x(), stored(IMAGE, 0, zero=5)], "all zeros"),
    case("MEAN", [x(), numbers(1, 2)], None),
    case("MEAN", [x(), numbers(-1)], "multiple of 4"),
    case("REDUCE_MAX", [x(), numbers(0)], "the batch"),
    case("PAD", [x(), stored((4, 2), 1, "int32")], "the batch"),
    case("PACK", [x(), x()], "the batch", options="PackOptions", axis=0),
    case("SPLIT", [numbers(3), x()], None),
    case("SPLIT", [numbers(0), x()], "the batch"),
    case("STRIDED_SLICE", [x(), numbers(0), numbers(8), numbers(2)], "stride"),
    case("PRELU", [x(), stored((1, 1, 6))], None),
    case("PRELU", [x(), stored((8, 8, 6))], "slope"),
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", [x((1, 8, 6)), state((1, 6), "int16")], None, (1, 8, 6)),
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", [x((1, 8, 6), "int16")], "works on int16", (1, 8, 6)),
    case("TILE", [x((1, 1, 1, 6)), numbers(1, 8, 8, 1)], None),
    case("TILE", [x((1, 4, 4, 6)), numbers(1, 2, 2, 1)], "repeats an axis"),
    resize(24, 48, None),
    resize(513, 513, None),
    resize(1, 33, "resize this large"),
    resize(256, 512, "resize this large"),
]


@pytest.mark.parametrize(("kind", "inputs", "shape", "options", "reason"), CASES)
def test_each_limit_is_named(tmp_path, kind, inputs, shape, options, reason):
    path = write_tflite(tmp_path / "model", kind, inputs, tensor("y", shape), **options)
    found = unmapped_operators(path)
    if reason is None:
        assert found == []
    else:
        assert found == [Unmapped(kind, 1, found[0].reason)]
        assert reason in found[0].reason
