"""From a frame to a model's input, and from its outputs to results, alike on host and device."""
