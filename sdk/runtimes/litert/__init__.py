"""LiteRT, on the CPU and on a Coral Edge TPU."""
