"""int8: static, dynamic, symmetric for TensorRT, and mixed with float where accuracy needs it."""
