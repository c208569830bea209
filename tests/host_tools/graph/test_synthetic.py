"""The sizes and values that a model gets when it comes without samples."""

import numpy as np
import pytest

from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import example_shapes
from host_tools.graph.simplify.simplification import simplify
from sdk.accuracy.replay.golden import input_shapes, read_inputs
from sdk.interface import TensorSpec, describe_sizes
from tests.host_tools.builder import models


def floats(name, *shape):
    return TensorSpec(name, "float32", shape)


def whole(name, *shape):
    return TensorSpec(name, "int64", shape)


@pytest.mark.parametrize("total", ["past_length + 1", "past_length+length", "total_length", "?"])
def test_a_decoder_gets_one_step_after_its_cache(total):
    specs = [
        whole("input_ids", "batch", "length"),
        whole("attention_mask", "batch", total),
        whole("position_ids", "batch", "length"),
        whole("encoder_attention_mask", "batch", "source"),
        floats("past_key_values.0.key", "batch", 3, "past_length", 8),
        floats("past_key_values.0.encoder.key", "batch", 3, "source", 8),
        TensorSpec("use_cache_branch", "bool", (1,)),
    ]
    [feeds] = synthetic_inputs(specs, 1)
    shapes = [(1, 1), (1, 17), (1, 1), (1, 16), (1, 3, 16, 8), (1, 3, 16, 8), (1,)]
    assert [each.shape for each in feeds.values()] == shapes
    assert (feeds["position_ids"].item(), feeds["use_cache_branch"].item()) == (16, True)
    sizes = "input_ids 1x1, attention_mask 1x17, position_ids 1x1 and 4 more"
    assert describe_sizes(feeds) == sizes


@pytest.mark.parametrize(
    ("specs", "metadata", "shape"),
    [
        ([floats("input", "batch", "samples")], {}, (1, 16000)),
        ([floats("waveform", "?")], {}, (16000,)),
        ([floats("audio", "N", 1, "?")], {}, (1, 1, 16000)),
        ([floats("input", "?", "?"), whole("sr")], {}, (1, 512)),
        ([floats("x", "n_samples", 4)], {}, (1, 4)),
        ([floats("y", 1, "2*T - 1", 4), floats("x", 1, "T", 4)], {}, (1, 31, 4)),
        ([floats("images", "N", 3, "h", "w")], {"imgsz": "[480, 640]"}, (1, 3, 480, 640)),
        ([floats("images", "N", "h", "w", 3)], {"imgsz": "[480, 640]"}, (1, 480, 640, 3)),
        ([floats("images", "N", 3, "h", "w")], {"imgsz": "320"}, (1, 3, 320, 320)),
        ([floats("images", "N", 3, "h", "w")], {"imgsz": "large"}, (1, 3, 64, 64)),
    ],
)
def test_sizes_follow_names_and_metadata(specs, metadata, shape):
    assert example_shapes(specs, metadata)[specs[0].name] == shape


def test_a_voice_is_told_the_length_of_its_text():
    specs = [whole("input", "N", "phonemes"), whole("input_lengths", "N"), floats("scales", 3)]
    [feeds] = synthetic_inputs(specs, 1)
    assert feeds["input_lengths"].tolist() == [feeds["input"].shape[1]]
    assert feeds["scales"].min() > 0


def test_a_model_whose_names_tell_nothing_gets_a_size_that_it_takes(tmp_path):
    text = "g (float[a,1,c] x) => (float[a,2,d] y) { y = Conv <strides = [160]> (x, w) }"
    path = models.save(tmp_path / "m.onnx", text, w=np.ones((2, 1, 1024), np.float32))
    manifest = build_files(path, BuildOptions(cache=False), tmp_path)
    golden = read_inputs(tmp_path / manifest.golden.replayed_inputs.sha256)
    assert input_shapes(golden)[0] == {"x": (1, 1, 16000)}
    assert simplify(path, tmp_path / "simple.onnx").check.method == "ran"
