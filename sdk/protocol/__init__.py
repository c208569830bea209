"""What host and device say to each other, and the one MQTT link that both use."""
