"""A year of a large fleet, in fast-forward."""
