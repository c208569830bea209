"""Makes an ONNX graph smaller without changing its answers."""
