"""Benchmarks. Run one with `python -m benchmarks.<name>`, on an otherwise idle machine."""
