"""Gives a clone of a disk image its own identity, and joins it to the fleet."""
