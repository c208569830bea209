"""Compiles all-integer TFLite for the Coral Edge TPU."""
