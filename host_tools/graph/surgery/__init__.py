"""Cuts and edits ONNX graphs: `edge extract`, `edge split` and `edge edit`."""
