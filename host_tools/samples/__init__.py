"""Reads the user's samples, labels and class names, and fits them to the model."""
