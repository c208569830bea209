"""How a host talks to the hub."""
