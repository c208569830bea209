"""The part of pycoral that finds and opens an Edge TPU."""

import os

from tflite_runtime import interpreter


def list_edge_tpus():
    path = os.environ["DOUBLE_EDGETPU"]
    return [{"type": "pci", "path": path}] if path else []


def load_edgetpu_delegate(options=None):
    return interpreter.load_delegate("libedgetpu.so.1", options or {})
