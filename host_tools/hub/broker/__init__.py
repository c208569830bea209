"""The Mosquitto that a hub can run itself, with its certificates and access rules."""
