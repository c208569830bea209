"""Joins the parts of the agent for the supervisor."""
