import pickle

import numpy as np
import pytest

import sdk
from host_tools.deployment.bundles import build
from host_tools.deployment.deploy import deploy
from host_tools.toolbox.comparing.comparison import compare
from host_tools.toolbox.conversion import convert
from sdk.errors import InputError
from tests.host_tools.graph.models import noise
from tests.tools import edge, missing

try:
    import torch
except ImportError:
    missing("torch")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
FEEDS = {"left": noise(3, 4), "right": noise(3, 4, seed=1)}
EXAMPLE = (torch.ones(2, 4), torch.zeros(2, 4))
AXES = {"left": {0: "rows"}, "right": {0: "rows"}}


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout = torch.nn.Linear(4, 5), torch.nn.Dropout()

    def forward(self, left, right, gain: float = 1.0):
        return self.dropout(self.layer(left - 2 * right)) * gain


def assert_answers_as_the_module(loaded, gain=1.0):
    expected = Mixer().eval()(*map(torch.tensor, FEEDS.values()), gain).detach().numpy()
    np.testing.assert_allclose(loaded.infer(FEEDS)["output"], expected, atol=1e-5, strict=True)


def test_a_module_is_deployed_under_its_class_name_with_the_exports_notes():
    module = Mixer()
    result = deploy(module, example_inputs=(*EXAMPLE, 3.0), dynamic_axes=AXES)
    assert result.succeeded and result.model == "Mixer" and module.training
    assert "fixed at the example's values: gain" in result.notes[0]
    assert_answers_as_the_module(sdk.load("Mixer"), gain=3.0)


@pytest.mark.full
def test_a_pt2_file_is_built_under_its_stem(tmp_path):
    example = tuple(map(torch.tensor, FEEDS.values()))
    torch.export.save(torch.export.export(Mixer().eval(), example), tmp_path / "blend.pt2")
    assert build(tmp_path / "blend.pt2", tmp_path / "b.edge").model == "blend"
    assert_answers_as_the_module(sdk.load(tmp_path / "b.edge"))


def test_torchscript_is_written_loaded_converted_and_compared(tmp_path):
    script = convert(
        Mixer(), tmp_path / "m.pt", to="torchscript", example_inputs=EXAMPLE, dynamic_axes=AXES
    )
    assert sdk.load(script.path).inputs == script.inputs and len(script.export.input_shapes) > 1
    assert_answers_as_the_module(sdk.load(script.path))

    with script.path.open("rb") as file:
        exported = convert(file, tmp_path / "m.onnx", to="onnx", opset=13, samples=FEEDS)
    assert (exported.accuracy.verdict, exported.accuracy.samples) == ("passed", 3)
    assert_answers_as_the_module(sdk.load(exported.path))

    other = Mixer()
    torch.nn.init.normal_(other.layer.weight)
    assert compare(exported.path, other, example_inputs=EXAMPLE).differs
    with pytest.raises(InputError, match="PyTorch model does not show its inner tensors"):
        compare(script.path, exported.path, layers=True)


@pytest.mark.full
def test_a_checkpoint_is_refused_with_the_lines_that_export_it(tmp_path):
    (tmp_path / "weights.pth").write_bytes(pickle.dumps({"layer.weight": [1.0]}))
    said = edge("build", tmp_path / "weights.pth", "-o", tmp_path / "m.edge", status=2).stderr
    assert "pickled checkpoint" in said and "torch.jit.trace" in said
