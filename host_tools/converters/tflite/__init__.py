"""Converts ONNX to TFLite, in float or all in integers."""
