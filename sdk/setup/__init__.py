"""What the host and the agent share to set a device up: its config, diagnosis and wheel."""
