"""Tries each of PyTorch's export methods, and keeps the first result that matches the model."""

import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from host_tools.base.disk import raise_if_full
from host_tools.graph.checking.noise import hold_noise
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.specs import input_specs, output_specs
from host_tools.models.pytorch import checks
from host_tools.models.pytorch.base import DynamicAxes, ExportReport, SampleReader, Shapes
from host_tools.models.pytorch.calls import Flat
from host_tools.models.pytorch.checks import ExportCase
from host_tools.models.pytorch.program import Program, as_tensors, make_program
from sdk.base.files import write_atomically
from sdk.errors import ConversionError, InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.torch.files import SIGNATURE_FILE, Signature, reason

_OLDEST_OPSET = 9
_SIZED_BY_VALUES = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}
_VALUE_READS = {"__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


def export(
    source: Any,
    output: Path,
    example_inputs: object,
    dynamic_axes: DynamicAxes | None,
    shapes: Shapes,
    opset: int | None,
    samples: SampleReader | None = None,
    fix_numbers: bool = False,
) -> ExportReport:
    """Write ONNX of that `opset`, or TorchScript when it is None."""
    if opset is not None and opset not in range(_OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1):
        raise InputError(f"PyTorch cannot export opset {opset!r}. Use one such as 17.")
    # Windows cannot delete weights that are still mapped.
    scratch = tempfile.TemporaryDirectory(prefix="edgeship-", ignore_cleanup_errors=True)
    with _isolated() as warned, scratch as folder:
        program = make_program(source, example_inputs, dynamic_axes, shapes, samples, fix_numbers)
        cases = checks.make_cases(program)
        reads_values = _reads_values(program)
        faults = []
        for method in _methods(program, reads_values, opset):
            draft = Path(tempfile.mkdtemp(dir=folder)) / "model"
            warned.clear()
            try:
                snr_db = _draft(program, cases, method, draft, opset)
                break
            except Exception as cause:
                raise_if_full(cause)
                faults.append(f"{method}: {reason(cause)}")
        else:
            if program.numbers:  # Some operators take only constants, as for a kernel's size.
                return export(source, output, None, dynamic_axes, shapes, opset, samples, True)
            raise ConversionError(
                "No export answers as the model does, so nothing was written.\n  "
                + "\n  ".join(faults)
                + "\nWrite branches on values with torch.where, keep sizes out of int(), or fix "
                "the dynamic axes."
            )

        notes = [*program.notes, *(f"Passed over {fault}." for fault in faults)]
        if method == "trace":
            notes += _trace_notes(program, reads_values, warned)
        if opset is None:
            write_atomically(output, draft.read_bytes())
            weights, inputs = None, checks.input_specs(program)
            outputs = checks.output_specs(program, cases)
        else:
            model = load_model(draft)
            weights, inputs = save_model(model, output), input_specs(model)
            outputs = output_specs(model)
            if unused := [x for x in program.example if x not in {spec.name for spec in inputs}]:
                notes.append(f"Left out, since no output depends on them: {', '.join(unused)}.")
    return ExportReport(
        path=output,
        weights=weights,
        inputs=inputs,
        outputs=outputs,
        method=method,
        opset=opset,
        checked_shapes=tuple(_shapes(case) for case in cases),
        snr_db=snr_db,
        notes=tuple(notes),
        state=program.state,
        fixed=program.fixed,
        draws_noise=program.draws_noise,
    )


def _shapes(case: ExportCase) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in case.feeds.items()}


def _methods(program: Program, reads_values: bool, opset: int | None) -> list[str]:
    """List the export methods to try. A trace is plainest, but only a script keeps branches."""
    if isinstance(program.module.model, torch.jit.ScriptModule):
        return ["script"]
    methods = ["script", "trace"] if reads_values else ["trace", "script"]
    if isinstance(program.module.model, torch.fx.GraphModule):
        return ["trace"] if opset is None else ["trace", "torch.export"]
    return methods if opset is None else [*methods, "torch.export"]


def _draft(
    program: Program, cases: list[ExportCase], method: str, path: Path, opset: int | None
) -> float:
    """Export by one method and check the file; return its signal to noise."""
    module = program.module
    if method == "script":
        module = Flat(torch.jit.script(module.model), module.call)
    if opset is None:
        signature = Signature(
            checks.input_specs(program), checks.output_specs(program, cases), _shapes(cases[0])
        )
        extra = {SIGNATURE_FILE: msgspec.json.encode(signature)}
        # Given a path, PyTorch would write that name into the file.
        path.write_bytes(_trace(module, program).save_to_buffer(_extra_files=extra))
    else:
        raw = path.with_name("raw.onnx")
        _export_onnx(
            _trace(module, program) if method == "script" else module, program, method, raw, opset
        )
        _tidy(raw, path, program, cases, opset)
        if program.draws_noise:
            hold_noise(steady := load_model(path))
            save_model(steady, path := path.with_name("steady.onnx"))
    runtime = "torch" if opset is None else "onnxruntime"
    config = RunnerConfig(path=str(path), runtime=runtime, provider="cpu", threads=allowed_cpus())
    runner = open_runner(config)
    with program.holding_noise():
        return checks.check(runner, cases)


def _trace(module: Flat, program: Program) -> Any:
    """Trace the module. Scripted parts keep their branches, and the example is not stored."""
    example = as_tensors(program.example)
    return torch.jit.trace(module, example, check_trace=False, strict=False, _store_inputs=False)


def _export_onnx(module: Any, program: Program, method: str, path: Path, opset: int) -> None:
    axes = {name: program.axes.get(name, {}) for name in program.example}
    if method == "torch.export":
        example = checks.unspecialised(program)
        free = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
        options = {"dynamo": True, "dynamic_shapes": (free,), "verbose": False}
    else:
        example = program.example
        options = {"dynamo": False, "dynamic_axes": axes}
    with _silenced():
        torch.onnx.export(
            module,
            as_tensors(example),
            str(path),
            input_names=list(example),
            output_names=list(program.output_names),
            opset_version=opset,
            **options,
        )


def _tidy(raw: Path, path: Path, program: Program, cases: list[ExportCase], opset: int) -> None:
    """Name the dynamic axes, and drop the source paths that would differ between machines."""
    model = load_model(raw)
    if (written := model.opset_imports[""]) != opset:
        raise ConversionError(f"this model needs opset={written}")
    ClearMetadataAndDocStringPass()(model)
    model.ir_version = min(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    )
    specs = (*checks.input_specs(program), *checks.output_specs(program, cases))
    shapes = {spec.name: spec.shape for spec in specs}
    # A few cases cannot tell the sizes of a detector's outputs, but the exporter leaves them free.
    counts = any(node.op_type in _SIZED_BY_VALUES for node in model.graph.all_nodes())
    for value in (*model.graph.inputs, *(() if counts else model.graph.outputs)):
        if (shape := shapes[value.name or ""]) is not None:
            value.shape = ir.Shape(shape)
    save_model(model, path)


def _trace_notes(program: Program, reads_values: bool, warned: list[Any]) -> Iterator[str]:
    places = {
        f"{Path(each.filename).name}:{each.lineno}": None
        for each in warned
        if issubclass(each.category, torch.jit.TracerWarning)
        and "torch" not in Path(each.filename).parts
    }
    if reads_values or (places and program.axes):
        what = "a tensor's values" if reads_values else "a tensor's size"
        where = f" ({', '.join(list(places)[:3])})" if places else ""
        yield (
            f"The model's Python code reads {what}{where}, and the trace keeps only the example's "
            "path. The checks agreed; an input that takes another path would not."
        )


def _reads_values(program: Program) -> bool:
    """Whether Python code takes numbers out of tensors, which a trace turns into constants."""
    called = set()

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            called.add(getattr(function, "__name__", ""))
            return function(*args, **(kwargs or {}))

    with torch.no_grad(), Watch():
        program.module(*as_tensors(program.example))
    return bool(called & _VALUE_READS)


@contextmanager
def _isolated() -> Iterator[list[Any]]:
    """Run an export with default modes and its own random state, and collect its warnings."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        yield warned


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence the exporter, whose C++ prints the graph to stdout and would corrupt JSON output."""
    level, stdout = logging.root.manager.disable, os.dup(1)
    try:
        logging.disable(logging.ERROR)
        with Path(os.devnull).open("w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
            os.dup2(nowhere.fileno(), 1)
            with redirect_stderr(nowhere):
                yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        logging.disable(level)
