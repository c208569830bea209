import numpy as np
import pytest

from host_tools.converters.base import NotApplicableError
from host_tools.converters.opsets import lower_ir_version, lower_opset
from host_tools.graph.files.loading import load_model
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.host_tools.converters.int8_models import snr


def test_an_opset_is_lowered_only_where_the_meaning_stays(tmp_path):
    text = """g (float[1,2,4,4] x) => (float[1,1,?,?] y) {
        a = Resize <mode = "linear", antialias = %d> (x, , scales)
        y, rest = Split <axis = 1, num_outputs = 2> (a)
    }"""
    scales = np.array([1, 1, 0.5, 0.5], "f")
    path = models.save(tmp_path / "m.onnx", text % 0, 19, 9, scales=scales)
    lower_opset(model := load_model(path), 17)
    assert model.opset_imports[""] == 17 and snr(path, model, [{"x": normal(1, 2, 4, 4)}]) == 150
    with pytest.raises(NotApplicableError, match="Resize"):
        lower_opset(load_model(models.save(path, text % 1, 19, 9, scales=scales)), 17)


def test_an_ir_version_is_not_lowered_under_its_types(tmp_path):
    text = "g (float8e4m3fn[4] x) => (float[4] y) { y = Cast <to = 1> (x) }"
    with pytest.raises(NotApplicableError, match=r"version 9 .* up to 8.*float8"):
        lower_ir_version(load_model(models.save(tmp_path / "m.onnx", text, 19, 9)), 8)
