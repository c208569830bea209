"""Exports PyTorch models to ONNX and TorchScript."""
