"""What the device says to hosts: its reports, and its replies to their requests."""
