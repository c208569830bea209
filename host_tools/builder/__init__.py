"""Builds checked variants and their manifest from a model and its samples."""
