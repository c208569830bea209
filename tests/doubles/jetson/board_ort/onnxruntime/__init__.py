"""The real ONNX Runtime, with the changes of `double_ort`."""

import importlib
import sys
from pathlib import Path

_folder = str(Path(__file__).parent.parent)
_place = sys.path.index(_folder)
del sys.modules[__name__], sys.path[_place]
try:
    _real = importlib.import_module(__name__)
finally:
    sys.path.insert(_place, _folder)
importlib.import_module("double_ort").install(_real)
