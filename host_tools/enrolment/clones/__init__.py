"""Enrols the clones of a disk image: their token, their discovery and their approval."""
