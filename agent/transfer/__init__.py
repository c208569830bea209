"""Pulls a version's files, piece by piece, and resumes from disk."""
