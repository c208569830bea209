"""Keeps a stateful model's state with the version that made it."""
