"""`Model.keep`: takes an input that the app chose to the device's folder of captures."""
