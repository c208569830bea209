"""Compares the active version with its shadow, or a canary with its last version, on live calls."""
