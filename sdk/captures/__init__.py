"""Captures: the live inputs that a device holds for `edge collect`."""
