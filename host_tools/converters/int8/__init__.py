"""Converts to int8: static, dynamic, or mixed with float where accuracy needs it."""
