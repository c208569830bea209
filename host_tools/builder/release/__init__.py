"""Reads what a release is built from: an edge.toml, or one model with its side files."""
