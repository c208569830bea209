"""The messages between hosts and devices, with their topics and signatures."""
