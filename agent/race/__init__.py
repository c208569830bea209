"""Checks and times every candidate on this hardware, and ranks those that pass."""
