"""Runs a changed ONNX graph beside its original, before the result is written."""
