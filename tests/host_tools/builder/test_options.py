import pytest

from host_tools.builder.options import BuildOptions, check_build_options, given_options
from host_tools.cli.option_groups import accuracy_options, bundle_options, sample_options
from host_tools.models.pytorch.base import ExportOptions
from sdk.errors import InputError

PLAIN = {"fit": "stretch", "scale": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "pi"}, "no target"),
        ({"name": "a/b"}, "cannot name"),
        ({"variants": ["onnx-int-8"]}, "Did you mean 'onnx-int8'"),
        ({"variant_files": {"onnx-fp32": "f"}}, "only edgetpu-int8"),
        ({"variant_files": {"edgetpu-int8": "f"}, "variants": ["onnx-fp32"]}, "unused"),
        ({"preprocess": "imagenett"}, "Did you mean 'imagenet'"),
        ({"mean": 0.5}, "never guessed"),
        ({**PLAIN, "std": (1, 0, 1)}, "above 0"),
        ({**PLAIN, "scale": 255}, "pass --scale 1/255"),
        ({**PLAIN, "mean": (1, 2)}, "each channel"),
        ({"max_drop": float("nan")}, "--max-drop"),
        ({"min_snr": -3}, "--min-snr"),
        ({"max_drop": 2}, "no effect"),
        ({"sample_channels": "bgr"}, "--sample-channels has no effect"),
        ({"sample_channels": "brg", "samples": "s"}, "no --sample-channels 'brg'"),
        ({"trials": 2}, "no effect"),
        ({"golden": "samples"}, "--golden samples has no effect.*Add --samples"),
        ({"golden": "sample", "samples": "s"}, "Did you mean 'samples'"),
        ({"trials": 0, "samples": "s"}, "from 1 to"),
        ({"trials": 2, "samples": "s", "target": "jetson"}, "does not make"),
        ({"tflite": True, "variants": ["onnx-fp32"]}, "Give one"),
        ({"meta": {"by": "\udcff"}}, "UTF-8"),
        ({"task": "classify"}, "no effect"),
        ({"metric": "score", "samples": "s"}, "module:function"),
        ({"metric": "a:b", "task": "classify", "samples": "s"}, "only one"),
    ],
)
def test_bad_options_are_named(options, message):
    options = dict(options)
    target = options.pop("target", "local")
    with pytest.raises(InputError, match=message):
        check_build_options(options, target)


def test_each_option_has_a_flag_unless_it_is_for_pytorch():
    flags = sample_options() | accuracy_options("1") | bundle_options(tflite=True, no_cache=True)
    assert flags.keys() == BuildOptions.__annotations__.keys() - ExportOptions.__annotations__
    assert given_options(flags) == ["tflite", "cache"]
