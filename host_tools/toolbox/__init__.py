"""Compare, quantize and convert: the commands that work on several forms of one model."""
