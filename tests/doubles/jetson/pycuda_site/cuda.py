"""Hides a real cuda-python, which the runner would prefer."""
