"""A device's models on disk, as apps and the agent read them."""
