"""Reaches devices through the user's own ssh: scripts, and tunnels to the embedded broker."""
