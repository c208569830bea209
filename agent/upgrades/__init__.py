"""Upgrades of the agent over the broker: installing one, its trial, and the launcher."""
