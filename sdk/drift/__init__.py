"""Summarises calls, and tells when recent ones differ from the samples."""
