"""Deploying in waves, with a way back."""
