"""The events behind `edge history`: what was asked of each device, and what it did."""
