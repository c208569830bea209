"""Upgrades agents over the broker: picks the wheels, packs them, and sends them in waves."""
