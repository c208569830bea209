"""Times models on this device when a host asks, leaving what is deployed as it is."""
