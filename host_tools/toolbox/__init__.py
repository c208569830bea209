"""The commands that compare, quantize, convert and simplify one model."""
