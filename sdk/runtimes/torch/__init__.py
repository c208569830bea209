"""TorchScript, on the CPU."""
