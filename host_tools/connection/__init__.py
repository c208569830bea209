"""Connects a command to its devices, through brokers and ssh tunnels."""
