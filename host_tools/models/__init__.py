"""Identifies and opens the user's model, whatever its format."""
