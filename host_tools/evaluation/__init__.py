"""Checks a variant against the original model, on the samples and beyond them."""
