"""Judges a candidate against the original model, on the host and on the device."""
