"""The ONNX standard's own test models, and the ways that one takes through edgeship."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test import loader

import host_tools
import sdk
from sdk.errors import InputError

# Not "real" or "light": the first downloads, and the second has no answers.
_STORED_KINDS = ("simple", "pytorch-converted", "pytorch-operator")


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float = 1e-3
    atol: float = 1e-7

    def with_weights(self):
        """Every input but the first as a weight, as in real models. Optimizers act on those."""
        model, names = onnx.ModelProto(), list(self.feeds)
        model.CopyFrom(self.model)
        fixed = [name for name in names[1:] if isinstance(self.feeds[name], np.ndarray)]
        if not fixed:
            return None
        model.graph.initializer.extend(numpy_helper.from_array(self.feeds[n], n) for n in fixed)
        feeds = {name: self.feeds[name] for name in names if name not in fixed}
        if model.ir_version >= 4:
            kept = [value for value in self.model.graph.input if value.name not in fixed]
            model.graph.ClearField("input")
            model.graph.input.extend(kept)
        return replace(self, name=f"{self.name}, with weights", model=model, feeds=feeds)


def node_cases():
    """Making them takes seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They overflow and divide by zero on purpose.
        made = loader.load_model_tests(kind="node")
    cases = [_case(each, each.model, *each.data_sets[0]) for each in made]
    return sorted(cases, key=lambda case: case.name)


def stored_cases(folder=loader.DATA_DIR):
    """Those that `folder` holds: newer releases of onnx leave out PyTorch's."""
    kinds = [kind for kind in _STORED_KINDS if Path(folder, kind).is_dir()]
    cases = []
    for each in (each for kind in kinds for each in loader.load_model_tests(folder, kind)):
        data = Path(each.model_dir, "test_data_set_0")
        inputs, outputs = (
            [onnx.load_tensor(file) for file in sorted(data.glob(f"{side}_*.pb"))]
            for side in ("input", "output")
        )
        cases.append(_case(each, onnx.load(data.with_name("model.onnx")), inputs, outputs))
    return sorted(cases, key=lambda case: case.name)


def _case(source, model, inputs, outputs):
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in weights]
    feeds = dict(zip(names, map(_plain, inputs), strict=True))
    return Case(source.name, model, feeds, list(map(_plain, outputs)), source.rtol, source.atol)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_right(case, found):
    assert list(found) == [value.name for value in case.model.graph.output]
    for new, old in zip(found.values(), case.expected, strict=True):
        _assert_close(new, old, case)


def _assert_close(new, old, case):
    if isinstance(old, list):
        assert isinstance(new, list)
        for pair in zip(new, old, strict=True):
            _assert_close(*pair, case)
    elif old is None or old.dtype.kind != "f":
        np.testing.assert_array_equal(new, old, strict=True)
    else:
        np.testing.assert_allclose(new, old, case.rtol, case.atol, strict=True)


def run_plainly(case, source):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, case.feeds), strict=True))


def runtime_is_right(case):
    try:
        assert_right(case, run_plainly(case, case.model.SerializeToString()))
    except Exception:
        return False
    return True


def loaded(case, path):
    return sdk.load(path).infer(case.feeds)


def simplified(case, path):
    output = path.with_name("simple.onnx")
    _on_noise_or_sample(host_tools.simplify, case, path, output)
    return run_plainly(case, output) if runtime_is_right(case) else None


def built(case, path):
    output = path.with_name("model.edge")
    _on_noise_or_sample(host_tools.build, case, path, output, cache=False)
    return loaded(case, output)


def _on_noise_or_sample(command, case, *paths, **options):
    """Noise is no valid shape or axis. The refusal then asks for samples, so give them."""
    if "sizes" not in case.feeds:  # Made-up ones would have Resize fill 64 on each axis.
        try:
            command(*paths, **options)
            return
        except InputError as refusal:
            if "--samples" not in str(refusal):
                raise
    options["samples"] = {name: [row] for name, row in case.feeds.items()}
    try:
        command(*paths, **options)
    except InputError as refusal:
        # One sample cannot show how a shape that is an input follows from the other inputs.
        if "add --golden samples" not in str(refusal):
            raise
        command(*paths, **options, golden="samples")
