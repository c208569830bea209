"""Describes ONNX models, TFLite models and bundles."""
