"""Prepares the variants that have passed for devices."""
