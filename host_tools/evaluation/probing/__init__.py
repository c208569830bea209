"""Checks a variant beyond the samples: in batches, at other sizes, and on stressed copies."""
