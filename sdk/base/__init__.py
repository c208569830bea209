"""Plumbing that every part uses: files, locks, text, child processes and format numbers."""
