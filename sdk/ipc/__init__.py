"""Shared serving: how an app and the agent talk over the socket in the store."""
