"""The device's service: fetches, checks, races and switches models."""
