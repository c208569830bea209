"""The variant `edgetpu-int8`: `tflite-int8` after Coral's compiler, run here or elsewhere."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.edgetpu.check import Unmapped, unmapped_operators
from host_tools.converters.tflite.binding import INT8_TOLERANCE, bind
from host_tools.converters.tflite.graph import Graph, tally
from host_tools.converters.tflite.interface import describe
from sdk.base.text import one_line
from sdk.bundle.manifest import Binding
from sdk.errors import ConversionError, InputError
from sdk.interface import TensorSpec
from sdk.runtimes.litert.edgetpu import CUSTOM_OPERATOR

COMPILER_VARIABLE = "EDGE_EDGETPU_COMPILER"

_COMPILE_SECONDS = 900
_MAPPED = "Mapped to Edge TPU"
_LOG_ROW = re.compile(r"^(\S+) +(\d+) +(\S.*?)\s*$", re.MULTILINE)
_VERSION = re.compile(r"Edge TPU Compiler version (\S+)")
_STREAMED = re.compile(r"streaming uncached model parameters: ([\d.]+)(\w+)")
_MAX_CAUSES_NAMED = 4
_LAST_CHARACTERS = 300


def to_edgetpu(source: ConverterInput) -> Converted:
    int8 = source.built["tflite-int8"]
    expected = unmapped_operators(int8.path)
    command = _command(source.folder, expected)
    shutil.copyfile(int8.path, source.folder / "model.tflite")
    source.progress("Compiling for the Edge TPU")
    output = _compile(command, source.folder, expected)
    path = source.folder / "model_edgetpu.tflite"
    mapped, on_cpu = _read_log(path.with_suffix(".log"))
    total = mapped + sum(row.count for row in on_cpu)
    if not mapped or not describe(path).compiled_for_edgetpu:
        raise ConversionError(
            f"The Edge TPU compiler mapped none of the {total} operators: "
            f"{_listed(expected or on_cpu)}. Change or cut off the first of them."
        )
    notes = [f"Edge TPU compiler {version}." for version in _VERSION.findall(output)[:1]]
    if on_cpu:
        notes.append(f"{total - mapped} of {total} operators stay on the CPU: {_listed(on_cpu)}.")
    if (streamed := _STREAMED.search(output)) and float(streamed[1]):
        notes.append(
            f"{streamed[1]} {streamed[2]} of weights do not fit on the chip, and cross the bus on "
            "every call."
        )
    if _ends(Graph(path)) != _ends(Graph(int8.path)):
        raise ConversionError("The Edge TPU compiler changed the model's inputs or outputs.")
    return replace(_standing_in(int8, path, notes), mapped_operators=(mapped, total))


def compile_file(model: Path, folder: Path) -> Path:
    """Compile an int8 TFLite file as it is, and return the result's path in `folder`."""
    try:
        command = _command(folder, [])
    except NotApplicableError:
        raise ConversionError(
            "edgetpu_compiler is not installed. Get it as docs/how-to/set-up-a-board.md shows, or "
            f"set {COMPILER_VARIABLE} to a WSL or Docker command for it."
        ) from None
    shutil.copyfile(model, folder / "model.tflite")
    _compile(command, folder, [])
    return folder / "model_edgetpu.tflite"


def adopt_compiled(source: ConverterInput, file: Path) -> Converted:
    """Take a file that was compiled elsewhere.

    It cannot run here, so the host checks the file that it was compiled from: this build's
    `tflite-int8`, or the NAME.tflite beside NAME_edgetpu.tflite.
    """
    if not describe(file).compiled_for_edgetpu:
        raise InputError(
            f"'{file}' has no operator mapped to the Edge TPU. Give the NAME_edgetpu.tflite that "
            "edgetpu_compiler wrote, and check its log."
        )
    compiled = Graph(file)
    path = Path(shutil.copyfile(file, source.folder / "model_edgetpu.tflite"))
    notes = ["Compiled elsewhere."]
    if on_cpu := [
        kind for kind in map(compiled.kind, compiled.operators) if kind != CUSTOM_OPERATOR
    ]:
        notes.append(f"These operators stay on the CPU: {tally(on_cpu)}.")

    sibling = file.with_name(file.name.removesuffix("_edgetpu.tflite") + ".tflite")
    int8 = source.built.get("tflite-int8")
    if sibling.is_file() and _ends(Graph(sibling)) == _ends(compiled):
        uncompiled = Path(shutil.copyfile(sibling, source.folder / "model.tflite"))
        try:
            int8 = bind(source, uncompiled, INT8_TOLERANCE)
        except ConversionError as cause:
            raise ConversionError(
                f"'{file.name}' may come from another model, or an older version of it. {cause}"
            ) from cause
    elif int8 is None or _ends(Graph(int8.path)) != _ends(compiled):
        raise InputError(
            f"'{file}' cannot be checked: its inputs and outputs are not those of this build's "
            "tflite-int8, in name, shape or scale. Put the file that it was compiled from beside "
            "it, so that the two are NAME.tflite and NAME_edgetpu.tflite."
        )
    return _standing_in(int8, path, notes)


def _standing_in(int8: Converted, compiled: Path, notes: list[str]) -> Converted:
    shown, (inputs, outputs) = describe(int8.path), Graph(int8.path).end_names()
    return Converted(
        compiled,
        input_bindings=_by_tensor_name(int8.input_bindings, shown.inputs, inputs),
        output_bindings=_by_tensor_name(int8.output_bindings, shown.outputs, outputs),
        notes=(*int8.notes, *notes),
        stand_in=int8,
    )


def _by_tensor_name(
    bindings: tuple[Binding, ...], shown: tuple[TensorSpec, ...], tensors: list[str]
) -> tuple[Binding, ...]:
    """Return bindings that need no signature, since the compiler may drop it."""
    names = {spec.name: tensor for spec, tensor in zip(shown, tensors, strict=True)}
    bindings = bindings or tuple(Binding(name, name) for name in names)
    return tuple(Binding(found.name, names[found.tensor], found.axes) for found in bindings)


def _ends(graph: Graph) -> list[dict[str, object]]:
    return [
        {graph.name(i): (graph.dtype(i), graph.shape(i), graph.quantization(i)) for i in side}
        for side in (graph.inputs, graph.outputs)
    ]


def _command(folder: Path, expected: list[Unmapped]) -> list[str]:
    chosen = os.environ.get(COMPILER_VARIABLE, "").strip()
    try:
        # A backslash in a Windows path is no escape.
        words = shlex.split(chosen.replace("\\", "\\\\") if os.name == "nt" else chosen)
    except ValueError as cause:
        raise InputError(f"{COMPILER_VARIABLE} is not a command: {cause}. Check it.") from cause
    program, *arguments = words or ["edgetpu_compiler"]
    found = shutil.which(program)
    if found is None and words:
        raise InputError(f"{COMPILER_VARIABLE} names '{program}', which is not a program here.")
    if found is None:
        raise NotApplicableError(
            "edgetpu_compiler is not installed. It runs on x86-64 Linux: get it as "
            f"docs/how-to/set-up-a-board.md shows, set {COMPILER_VARIABLE} to a WSL or Docker "
            "command for it, or compile elsewhere and pass --variant-file edgetpu-int8=FILE. "
            f"{_forecast(expected)}"
        )
    mounted = [word.replace("{folder}", str(folder.absolute())) for word in arguments]
    return [str(Path(found).absolute()), *mounted]


def _compile(command: list[str], folder: Path, expected: list[Unmapped]) -> str:
    """Run the compiler on a bare file name, which means the same inside WSL or a container."""
    try:
        done = subprocess.run(
            [*command, "model.tflite"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_COMPILE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as cause:
        problem = getattr(cause, "strerror", None) or f"no result in {_COMPILE_SECONDS} s"
        raise ConversionError(f"The Edge TPU compiler did not run: {problem}.") from cause
    output = done.stdout.decode(errors="replace")
    has_result = all((folder / f"model_edgetpu.{kind}").is_file() for kind in ("tflite", "log"))
    # A wrapper may hide its status, and a search prints this for attempts before one that works.
    if done.returncode or (not has_result and "Compilation failed" in output):
        ending = one_line(output.strip()[-_LAST_CHARACTERS:]) or f"exit status {done.returncode}"
        raise ConversionError(f"The Edge TPU compiler failed: {ending} {_forecast(expected)}")
    if not has_result:
        raise ConversionError(
            f"The Edge TPU compiler left no result in its working folder. If {COMPILER_VARIABLE} "
            "has --out_dir or --num_segments, leave that out. If it starts a container, mount "
            "that folder: -v {folder}:/work -w /work"
        )
    return output


def _read_log(log: Path) -> tuple[int, list[Unmapped]]:
    table = log.read_text("utf-8", errors="replace").partition("\nOperator ")[2]
    rows = _LOG_ROW.findall(table)
    if not rows:
        raise ConversionError("The Edge TPU compiler's log has no table of operators.")
    mapped = sum(int(count) for _, count, status in rows if status == _MAPPED)
    on_cpu = [
        Unmapped(kind, int(count), status) for kind, count, status in rows if status != _MAPPED
    ]
    # Those that only follow an unmapped operator come after the ones at fault.
    return mapped, sorted(on_cpu, key=lambda row: "subgraph" in row.reason)


def _forecast(expected: list[Unmapped]) -> str:
    if not expected:
        return "The static check finds no operator that would stay on the CPU."
    return f"The static check expects these to stay on the CPU: {_listed(expected)}."


def _listed(rows: list[Unmapped]) -> str:
    more = sum(row.count for row in rows[_MAX_CAUSES_NAMED:])
    return ", ".join(map(str, rows[:_MAX_CAUSES_NAMED])) + (f" and {more} more" if more else "")
