"""What TensorRT needs: its own kind of int8, and engine files."""
