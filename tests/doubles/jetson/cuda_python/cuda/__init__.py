"""cuda-python 13, which has only `cuda.bindings`."""
