"""Sends each call outside a lossy variant's checked range to its float fallback."""
