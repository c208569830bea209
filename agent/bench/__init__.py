"""Times models and checks the hardware when a host asks, leaving what is deployed as it is."""
