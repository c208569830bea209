"""Reads WAV files as samples: `files` decodes them, and `chunking` says how they are cut."""
