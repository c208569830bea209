"""Compares two models, by their outputs or layer by layer."""
