"""Reads what a TFLite file says of itself, as text by key, like an ONNX file's metadata.

TensorFlow's metadata writer adds a flatbuffer with the input's normalisation, and appends a zip
with the labels. Ultralytics appends a zip with its own metadata.
"""

from __future__ import annotations

import ast
import contextlib
import json
import mmap
import re
import struct
from pathlib import Path
from typing import Iterator

from sdk.base.zips import ZIP_DAMAGE, open_member, open_zip
from sdk.limits import MAX_NAMES_DOCUMENT_BYTES, MAX_TEXT_FILE_BYTES
from sdk.runtimes.litert.flatbuffer import Table

_PACKED = re.compile(r".*(label|meta).*\.(txt|json)", re.IGNORECASE)
_SSD_OPERATOR = b"TFLite_Detection_PostProcess"
# The numbers of fields, in schema.fbs and then in metadata_schema.fbs.
_OPERATOR_CODES, _SUBGRAPHS, _BUFFERS, _METADATA, _CUSTOM_CODE = 1, 2, 4, 6, 1
_TENSORS, _INPUTS, _TYPE, _QUANTIZATION, _SCALE, _ZERO_POINT = 0, 1, 1, 4, 2, 3
_SUBGRAPH_METADATA, _INPUT_METADATA, _PROCESS_UNITS = 3, 2, 4
_UINT8, _NORMALIZATION = 3, 1


def read_metadata(path: Path) -> dict[str, str]:
    """Parts that are damaged are left out, since the model runs without them."""
    found: dict[str, str] = {}
    for text in packed_files(path):
        if not text.lstrip().startswith("{"):
            found.setdefault("names", repr([line.strip() for line in text.rstrip().split("\n")]))
        elif isinstance(document := _parsed(text[:MAX_NAMES_DOCUMENT_BYTES]), dict):
            found.update((_text(key), _text(value)) for key, value in document.items())
    with contextlib.suppress(struct.error, IndexError, ValueError), contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        for key, values in zip(("mean", "std"), _normalisation(Table(data, 0))):
            found[f"tflite.{key}"] = repr(list(values))
    return found


def packed_files(path: Path) -> Iterator[str]:
    """Yield the files of labels and metadata in the appended zip."""
    with contextlib.suppress(*ZIP_DAMAGE), open_zip(path) as archive:
        for member in archive.infolist()[:16]:
            if _PACKED.fullmatch(member.filename) and member.file_size <= MAX_TEXT_FILE_BYTES:
                with open_member(archive, member.filename) as file:
                    yield file.read().decode("utf-8-sig")


def _parsed(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):  # Older exports wrote Python's text.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse(text)
    return None


def _text(value: object) -> str:
    """JSON can hold a lone surrogate, which a manifest cannot."""
    return str(value).encode(errors="replace").decode()


def _normalisation(model: Table) -> tuple[tuple[float, ...], ...]:
    """Return the mean and std that make the first input from pixels, or nothing if unknown."""
    stated = _stated_normalisation(model)
    is_ssd = any(code.text(_CUSTOM_CODE) == _SSD_OPERATOR for code in model.tables(_OPERATOR_CODES))
    graph = model.tables(_SUBGRAPHS)[0]
    tensor = graph.tables(_TENSORS)[graph.numbers(_INPUTS, "i")[0]]
    if tensor.number(_TYPE, "b") != _UINT8 or not (stated or is_ssd):
        return stated
    # Such a file takes the pixels as they are. Callers give floats, which are quantized back.
    quantization = tensor.table(_QUANTIZATION)
    scale = quantization.numbers(_SCALE, "f") if quantization else ()
    if not (quantization and scale and scale[0]):
        return (0.0,), (1.0,)
    return (float((*quantization.numbers(_ZERO_POINT, "q"), 0)[0]),), (1 / scale[0],)


def _stated_normalisation(model: Table) -> tuple[tuple[float, ...], ...]:
    for entry in model.tables(_METADATA):
        if entry.text(0) != b"TFLITE_METADATA":
            continue
        stated = Table(model.tables(_BUFFERS)[entry.number(1, "I")].text(0), 0)
        graphs = stated.tables(_SUBGRAPH_METADATA)[:1]
        for tensor in graphs[0].tables(_INPUT_METADATA)[:1] if graphs else ():
            for unit in tensor.tables(_PROCESS_UNITS):
                if unit.number(0, "B") == _NORMALIZATION and (options := unit.table(1)):
                    return options.numbers(0, "f"), options.numbers(1, "f")
    return ()
