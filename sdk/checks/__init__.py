"""The hardware checks, which the tests and `edge doctor --deep` both run."""
