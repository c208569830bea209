"""Reads a detector's outputs as boxes, and measures what a candidate loses on them."""
