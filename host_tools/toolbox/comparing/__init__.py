"""`compare`: two models against each other, by their outputs or layer by layer."""
