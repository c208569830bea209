"""Installs the agent as a systemd service, upgrades it and removes it."""
