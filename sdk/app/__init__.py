"""Loads a file or a deployed model for an app, checks its inputs, and follows updates."""
