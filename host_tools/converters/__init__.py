"""Turns a model into other formats and precisions."""
