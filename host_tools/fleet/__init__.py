"""Keys, devices and deployments."""
