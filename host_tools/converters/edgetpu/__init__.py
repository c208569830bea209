"""From all-integer TFLite to a file for the Coral Edge TPU."""
