"""Reads images as samples, and decides how they become a model's input."""
