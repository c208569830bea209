"""Turns a float TFLite file into an all-integer one."""
