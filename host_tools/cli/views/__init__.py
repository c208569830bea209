"""Prints each command's result for a person to read."""
