"""Counts and times an app's calls, and hands those metrics to the agent."""
