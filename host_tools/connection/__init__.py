"""How a command reaches its devices: brokers, tunnels, and the session held through them."""
