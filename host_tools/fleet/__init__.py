"""What this host knows of the fleet: its keys, devices, standing orders and history."""
