"""Keeps the results of build steps, so that a later build can reuse them."""
