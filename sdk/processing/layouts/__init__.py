"""Finds how a model's outputs are to be read: as a detector's boxes, or as class scores."""
