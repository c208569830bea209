"""Deploys in waves, and rolls the canaries back if a wave fails."""
