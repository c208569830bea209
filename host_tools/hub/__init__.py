"""The hub: stays up, serves model data, records reports, and restores or runs the broker."""
