"""Measures a model's inner tensors on samples, and chooses their int8 ranges."""
