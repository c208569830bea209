"""`edge dashboard`: a read-only page about the fleet, served on loopback."""
