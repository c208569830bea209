"""Converts ONNX models to ncnn, with pnnx."""
