"""Sends the device's reports to hosts, and answers their requests."""
