"""From PyTorch to ONNX and TorchScript."""
