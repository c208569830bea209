"""The MQTT connection that the host and the agent both use."""
