"""Tells whether an address stays on this computer."""

import ipaddress


def is_loopback(host: str) -> bool:
    """It asks no resolver, so of all names only `localhost` counts."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
