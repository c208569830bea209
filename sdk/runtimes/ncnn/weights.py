"""Loads a net's weights without stopping the app's other threads for the whole time.

ncnn holds the interpreter lock while it loads. Reading the file for it, layer by layer, lets the
other threads run at every read.
"""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from sdk.base.text import file_trouble
from sdk.errors import InferenceError

# pybind11 passes a C pointer as a capsule with no name.
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def load_weights(ncnn: Any, net: Any, path: Path) -> None:
    class Reader(ncnn.DataReader):  # type: ignore[misc]
        def read(self, buffer: object, size: int) -> int:
            if size == 0:
                return 0
            return file.readinto((ctypes.c_char * size).from_address(_address_in(buffer, None)))

    try:
        with path.open("rb") as file:
            # ncnn itself would accept the larger file of another model.
            fits = net.load_model(Reader()) == 0 and not file.read(1)
    except OSError as cause:
        raise InferenceError(file_trouble(cause, "read", path)) from cause
    if not fits:
        raise InferenceError(
            "ncnn cannot load the weights: the .bin file is damaged, or belongs to another model."
        )
