"""Preprocessing: from a camera frame to a model's input, alike on the host and the device."""
