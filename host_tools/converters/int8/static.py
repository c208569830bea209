"""Static int8: weights and activations, with ranges taken from the calibration samples."""

from dataclasses import replace

from host_tools.converters.base import Converted, Source
from host_tools.converters.int8.calibrated import StaticInt8
from host_tools.converters.int8.readying import (
    SEVEN_BIT_NOTE,
    load_float_model,
    needs_seven_bit_weights,
    require_samples,
)


def to_static_int8(source: Source) -> Converted:
    require_samples(source)
    seven_bits = needs_seven_bit_weights(source.target)
    plan = StaticInt8(load_float_model(source.path), source.calibration, seven_bits, source.folder)
    converted = plan.write(source.folder / "model.onnx")
    return replace(converted, notes=(SEVEN_BIT_NOTE,) if seven_bits else ())
