"""The device's check: a candidate's error on the golden inputs, against the host's error."""
