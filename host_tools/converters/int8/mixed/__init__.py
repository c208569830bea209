"""Searches for the fewest layers that must stay in float for int8 to pass the check."""
