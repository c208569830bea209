"""From a model and its samples to checked variants and their manifest."""
