"""Restates the ONNX operators that the TFLite converter refuses or misreads."""
