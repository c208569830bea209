"""Times models, in the same way on the host and on a device."""
