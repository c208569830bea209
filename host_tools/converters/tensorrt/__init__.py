"""Makes TensorRT's own kind of int8, and its engine files."""
