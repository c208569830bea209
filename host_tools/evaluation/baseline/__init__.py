"""Summarises the samples and the original's answers, for devices to measure drift by."""
