import importlib
import io
import os
import pickle
import subprocess
import sys
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

from host_tools.models.identify import format_of, identify
from host_tools.models.pytorch.export import export_onnx, export_torchscript
from sdk.errors import ConversionError, InferenceError, InputError, UnavailableError
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.model_formats import PYTORCH
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.torch.state import changes_itself
from tests.tools import ROOT

# In CI a missing torch fails.
torch = importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["model.onnx", "model.pt"])
def output(request, tmp_path):
    return tmp_path / request.param


def export(source, output, **options):
    function = export_onnx if output.suffix == ".onnx" else export_torchscript
    return function(source, output, **options)


def load(path, threads=2):
    runtime = "onnxruntime" if path.suffix == ".onnx" else "torch"
    return open_runner(
        RunnerConfig(path=str(path), runtime=runtime, provider="cpu", threads=threads)
    )


def assert_answers(path, expected, **feeds):
    actual = load(path).run({name: tensor.numpy() for name, tensor in feeds.items()})
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name], tensor.detach().numpy(), rtol=1e-4, atol=1e-5)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)

    def forward(self, ids, mask):
        states = self.embed(ids) * mask.unsqueeze(-1)
        return {"states": states, "scores": self.head(states.mean(1))}


def text(batch=2, length=5):
    return {"ids": torch.randint(20, (batch, length)), "mask": torch.rand(batch, length)}


def cnn():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())


TEXT_AXES = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}


def test_several_inputs_keep_their_names_and_dynamic_axes(output):
    model, example = Encoder(), {name: x.numpy() for name, x in reversed(text().items())}
    report = export(model, output, example_inputs=example, dynamic_axes=TEXT_AXES)
    assert report.inputs == load(output).inputs
    assert report.inputs == (
        TensorSpec("ids", "int64", ("batch", "length")),
        TensorSpec("mask", "float32", ("batch", "length")),
    )
    assert [spec.shape for spec in report.outputs] == [("batch", "length", 4), ("batch", 3)]
    assert {(1, 5), (3, 5), (2, 6)} <= {shapes["ids"] for shapes in report.checked_shapes}
    assert (report.method, report.notes) == ("trace", ())
    feeds = text(7, 11)
    assert_answers(output, model(**feeds), **feeds)


def test_listed_axes_that_must_agree_are_resized_together(output):
    axes = {"ids": [0, 1], "mask": [0, -1]}
    model, feeds = Encoder(), text(3, 9)
    export(model, output, example_inputs=tuple(text().values()), dynamic_axes=axes)
    assert_answers(output, model(**feeds), **feeds)


def test_the_module_and_its_example_are_left_as_found(output):
    model = nn.Sequential(nn.ReLU(inplace=True), *cnn(), nn.utils.weight_norm(nn.Conv2d(4, 2, 1)))
    model[1].eval().requires_grad_(False)
    model.lock = threading.Lock()
    example = torch.randn(2, 1, 6, 6)

    def state():
        tensors = [example, torch.get_rng_state(), *model.state_dict().values()]
        flags = [part.training for part in model.modules()]
        return [x.tolist() for x in tensors], flags, [x.requires_grad for x in model.parameters()]

    before = state()
    export(model, output, example_inputs=example)
    assert state() == before
    assert_answers(output, {"output": model.eval()(example.clone())}, input=example)


def test_onnx_export_repeats_and_suits_old_runtimes(tmp_path):
    model, paths = Encoder(), [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for path in paths:
        export_onnx(model, path, example_inputs=text(), dynamic_axes=TEXT_AXES)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    written = onnx.load(paths[0])
    assert (written.ir_version, written.opset_import[0].version) == (8, 17)


@dataclass
class Step:
    y: torch.Tensor
    state: tuple
    loss: None = None


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(3, 4)

    def forward(self, x, state, *, gain=1.0):
        y, state = self.cell(x, state)
        return Step(y * gain, state)


def test_nested_arguments_and_results_are_flattened(output):
    model, x, h, c = Recurrent(), torch.rand(5, 1, 3), torch.rand(1, 1, 4), torch.rand(1, 1, 4)
    example = {"x": x, "state": (h, c), "gain": 2.0}
    report = export(model, output, example_inputs=example, dynamic_axes={"x": {0: "time"}})
    step = model(**example)
    expected = {"y": step.y, "state_0_out": step.state[0], "state_1_out": step.state[1]}
    assert_answers(output, expected, x=x, state_0=h, state_1=c)
    assert "gain" in report.notes[0]


@dataclass(frozen=True)
class Pair:
    a: torch.Tensor
    b: torch.Tensor


class Packed(nn.Module):
    def forward(self, pair, batch, x):
        return pair.a - 2 * pair.b + 3 * batch["c"] - 4 * x


def test_tensors_in_a_dataclass_or_any_mapping_are_inputs(output):
    export(
        Packed(),
        output,
        example_inputs=(Pair(*torch.rand(2, 3)), UserDict(c=np.ones(3, "f")), torch.rand(3)),
    )
    a, b, c, x = torch.rand(4, 3)
    expected = {"output": Packed()(Pair(a, b), {"c": c}, x)}
    assert_answers(output, expected, pair_a=a, pair_b=b, batch_c=c, x=x)


class Halves(nn.Module):
    def forward(self, x, pairs):
        return x + pairs.reshape(-1, 2).sum(1)


@pytest.mark.full
def test_axes_that_are_in_proportion_stay_dynamic(tmp_path):
    size = torch.export.Dim("size", max=64)
    example, free = (torch.rand(3), torch.rand(6)), ({0: size}, {0: 2 * size})
    path = export(
        torch.export.export(Halves(), example, dynamic_shapes=free), tmp_path / "m.onnx"
    ).path
    x, pairs = torch.rand(5), torch.rand(10)
    assert_answers(path, {"output": Halves()(x, pairs)}, x=x, pairs=pairs)


def test_frozen_attention_exports_under_inference_mode(tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False).eval()
    x, path = torch.rand(2, 5, 8), tmp_path / "model.onnx"
    with torch.inference_mode():
        export_onnx(model, path, example_inputs=x)
    assert_answers(path, {"output": model(x)}, src=x)


class RareBranch(nn.Module):
    def forward(self, x):
        if x.sum() > 1000:
            return x * 2
        return x + 1


def test_a_branch_on_values_is_kept_though_no_check_takes_it(output):
    assert export(RareBranch(), output, example_inputs=torch.ones(3)).method == "script"
    large = torch.full((3,), 999.0)
    assert_answers(output, {"output": large * 2}, x=large)


def test_a_branch_that_only_a_trace_can_take_is_noted(output):
    model = Function(lambda x: x * 2 if x.sum() > 1000 else x + 1)
    report = export(model, output, example_inputs=torch.ones(3))
    assert "reads a tensor's values (test_pytorch.py:" in report.notes[-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.sum() >= 0 else x + 1,
        lambda x: torch.from_numpy(np.exp(x.numpy())) + x,
        lambda x: x / int(x.shape[0]),
    ],
    ids=["branch", "numpy", "size"],
)
def test_an_export_that_answers_differently_is_not_written(tmp_path, function):
    path = tmp_path / "model.pt"
    path.write_bytes(b"earlier")
    with pytest.raises(ConversionError, match="trace: on other inputs"):
        export(Function(function), path, example_inputs=torch.zeros(3), dynamic_axes={"x": [0]})
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


def test_an_operator_that_a_trace_cannot_export_goes_through_torch_export(tmp_path, capfd):
    model, path = Function(lambda x: torch.fft.fft(x).real), tmp_path / "model.onnx"
    report = export_onnx(model, path, example_inputs=torch.ones(1, 3), dynamic_axes={"x": {0: "n"}})
    assert report.method == "torch.export"
    assert report.inputs[0].shape == report.outputs[0].shape == ("n", 3)
    x = torch.rand(7, 3)
    assert_answers(path, {"output": model(x)}, x=x)
    assert b"test_pytorch.py" not in path.read_bytes()
    assert capfd.readouterr().out == ""


def test_an_output_sized_by_values_stays_dynamic(tmp_path):
    model = Function(lambda x: x[x > 1000])
    report = export_onnx(model, tmp_path / "model.onnx", example_inputs=torch.ones(3))
    assert isinstance(report.outputs[0].shape[0], str)


def test_a_traced_file_needs_no_shapes(output, tmp_path):
    model, feeds = Encoder(), text()
    torch.jit.trace(model, tuple(text().values()), strict=False).save(tmp_path / "traced")
    report = export(tmp_path / "traced", output)
    assert [spec.shape for spec in report.inputs] == [(2, 5), (2, 5)]
    assert_answers(output, model(**feeds), **feeds)


def test_a_scripted_file_takes_shapes(output, tmp_path):
    model, feeds = Encoder(), text()
    data = torch.jit.script(model).save_to_buffer()
    with pytest.raises(InputError, match="--shape ids="):
        export(data, output)
    export(io.BytesIO(data), output, shapes={"ids": (2, 5), "mask": (2, 5)})
    assert_answers(output, model(**feeds), **feeds)


def test_a_shape_needs_no_name_for_the_only_input(tmp_path):
    torch.jit.script(cnn()).save(tmp_path / "scripted.pt")
    for source in (cnn(), tmp_path / "scripted.pt"):
        report = export_onnx(source, tmp_path / "model.onnx", shapes={"": (2, 1, 6, 6)})
        assert [spec.shape for spec in report.inputs] == [(2, 1, 6, 6)]


def test_our_torchscript_converts_on_with_its_names_and_axes(tmp_path):
    model, feeds = Encoder(), text(3, 8)
    first = export(model, tmp_path / "a.pt", example_inputs=text(), dynamic_axes=TEXT_AXES)
    second = export(first.path, tmp_path / "b.onnx")
    assert (second.inputs, second.outputs) == (first.inputs, first.outputs)
    assert_answers(second.path, model(**feeds), **feeds)


def test_a_pt2_file_keeps_its_dynamic_axes(output, tmp_path):
    model, feeds, free = Encoder().eval(), text(6, 5), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, tuple(text().values()), dynamic_shapes=(free, free))
    torch.export.save(program, tmp_path / "model.pt2")
    export(tmp_path / "model.pt2", output)
    assert_answers(output, model(**feeds), **feeds)
    fixed = export(program, output, shapes={"ids": (4, 5), "mask": (4, 5)})
    assert [spec.shape for spec in fixed.inputs] == [(4, 5), (4, 5)]


def test_a_program_must_have_been_exported_in_evaluation_mode(tmp_path):
    model, x, path = cnn(), torch.rand(2, 1, 6, 6), tmp_path / "model.onnx"
    with pytest.raises(InputError, match="training mode"):
        export(torch.export.export(model, (x,)), path)
    export(torch.export.export(model.eval(), (x,)), path)
    assert_answers(path, {"output": model(x)}, input=x)


def test_a_shortcut_for_a_full_mask_is_caught(tmp_path):
    model = Function(lambda mask: mask + 1 if mask.all() else mask * 5)
    with pytest.raises(ConversionError, match="trace: on other inputs"):
        export(model, tmp_path / "model.pt", example_inputs=torch.ones(1, 4).long())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
def test_a_checkpoint_is_refused_without_being_unpickled(tmp_path, save):
    checkpoint = tmp_path / "checkpoint"
    with checkpoint.open("wb") as file:
        save(Touch(tmp_path / "unpickled"), file)
    assert format_of(checkpoint) == PYTORCH
    for attempt in (lambda: export(checkpoint, tmp_path / "m.onnx"), lambda: load(checkpoint)):
        with pytest.raises(InputError, match=r"(?s)pickled checkpoint.*torch\.jit\.trace"):
            attempt()
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (cnn(), {"example_inputs": None}, "needs example_inputs"),
        (cnn(), {"example_inputs": torch.ones(1, 3, 6, 6)}, r"float32 \(1, 3, 6, 6\)"),
        (cnn(), {"dynamic_axes": {"inptu": [0]}}, "Did you mean 'input'"),
        (cnn(), {"dynamic_axes": {"input": [4]}}, "no axis 4"),
        (cnn(), {"dynamic_axes": {"input": {0: "n", 2: "n"}}}, "sizes 1 and 6"),
        (cnn(), {"shapes": {"input": (1, 1, 6, 6)}}, "not both"),
        (cnn(), {"opset": 99}, "opset 99"),
        (cnn().state_dict(), {}, "state dict"),
        (Function(lambda x: x.view(36)), {"dynamic_axes": {"x": {0: "n"}}}, "axis 'n' is 2"),
        (Function(lambda x: x + torch.randint(10**6, (1,))), {}, "from call to call"),
        (Function(lambda x: "cat"), {}, "has type str"),
        (Function(lambda x: x.to_sparse()), {}, "to_dense"),
        (
            cnn(),
            {"example_inputs": torch.ones(0, 1, 6, 6), "dynamic_axes": {"input": [0]}},
            "empty",
        ),
        (Function(lambda x: x.bfloat16()), {}, "a type that numpy lacks"),
        (Path("absent.pt"), {}, "does not exist"),
    ],
)
def test_bad_input_names_the_cause(tmp_path, model, options, cause):
    options = {"example_inputs": torch.ones(1, 1, 6, 6), **options}
    with pytest.raises(InputError, match=cause):
        export_onnx(model, tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_source_file_must_be_whole(tmp_path):
    path = export(cnn(), tmp_path / "model.pt", shapes={"input": (1, 1, 6, 6)}).path
    path.write_bytes(path.read_bytes()[:999])
    assert format_of(path) == PYTORCH
    with pytest.raises(InputError, match="not a whole"):
        export(path, tmp_path / "model.onnx")


def test_telling_sources_apart_imports_no_torch(tmp_path):
    assert identify(cnn(), tmp_path).format == PYTORCH
    torch.jit.script(cnn()).save(tmp_path / "script")
    script = (
        "import sys, pathlib; from host_tools.models.identify import identify; "
        "print([identify(x, pathlib.Path(sys.argv[1])).format.name for x in (*sys.argv[2:], b'', 7)"
        "], 'torch' in sys.modules)"
    )
    paths = [tmp_path, tmp_path / "script", ROOT / "examples" / "fashion.onnx"]
    printed = subprocess.check_output([sys.executable, "-c", script, *paths], cwd=ROOT, text=True)
    assert printed == "['pytorch', 'onnx', 'onnx', 'onnx'] False\n"


def test_a_missing_torch_gives_the_install_command(tmp_path, monkeypatch):
    assert probe("torch", "cpu").available
    data = torch.jit.script(cnn()).save_to_buffer()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert probe("torch", "cpu").fix.endswith("pip install torch")
    with pytest.raises(UnavailableError, match="pip install torch"):
        export_onnx(data, tmp_path / "model.onnx")


def test_runner_reads_a_foreign_traced_file_at_any_size(tmp_path):
    model, feeds, path = Encoder(), text(4, 9), tmp_path / "traced.pt"
    torch.jit.trace(model, tuple(text().values()), strict=False).save(path)
    assert [str(x) for x in load(path).inputs] == ["ids: int64 (?, ?)", "mask: float32 (?, ?)"]
    assert_answers(path, model(**feeds), **feeds)
    with pytest.raises(InferenceError, match="index out of range"):
        load(path).run({"ids": np.full((1, 1), 99), "mask": np.ones((1, 1), "float32")})


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(3))

    def forward(self, x, by: float, scale: int = 1):
        return x.add_(by * scale), self.table


def test_runner_gives_each_thread_its_own_arrays_and_leaves_torch_alone(tmp_path):
    torch.jit.script(Shift()).save(tmp_path / "scripted.pt")
    threads, runner = torch.get_num_threads(), load(tmp_path / "scripted.pt", threads=1)
    x = np.zeros(3, "float32")

    def call(by):
        return runner.run({"x": x, "by": np.array(float(by))})

    call(0)["output_1"][:] = 5
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(40)))
    assert [result["output_0"][0] for result in results] == list(range(40))
    assert not x.any() and not results[0]["output_1"].any()
    assert torch.get_num_threads() == threads and torch.is_grad_enabled()


class Remembering(nn.Module):
    """Gives `x + 1` on its first call, whichever way it keeps count."""

    __constants__ = ("way",)

    def __init__(self, way):
        super().__init__()
        self.way, self.calls = way, 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        if self.way == "in place":
            self.total.add_(1)
        elif self.way == "through a view":
            self.total[:].copy_(self.total + 1)
        elif self.way == "assigned":
            self.total = self.total + 1
        elif self.way == "a number":
            self.calls += 1
        else:
            return (x + self.total).add_(1)
        return x + self.total + self.calls


@pytest.mark.parametrize("way", ["in place", "through a view", "assigned", "a number", "none"])
def test_runner_forgets_what_a_call_does_to_the_module(tmp_path, way):
    script = torch.jit.script(nn.Sequential(Remembering(way)))
    script.save(tmp_path / "scripted.pt")
    runner = load(tmp_path / "scripted.pt")
    for _ in range(3):
        [answer] = runner.run({runner.inputs[0].name: np.float32([1, 2])}).values()
        assert answer.tolist() == [2, 3]
    assert changes_itself(script) == (way != "none")


def test_runner_keeps_fp32_whatever_the_app_has_chosen(tmp_path):
    model, x, path = nn.Linear(64, 64), torch.rand(32, 64), tmp_path / "traced.pt"
    torch.jit.trace(model, x).save(path)
    expected, runner = model(x).detach().numpy(), load(path)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            [found] = runner.run({runner.inputs[0].name: x.numpy()}).values()
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert torch.backends.mkldnn.enabled
