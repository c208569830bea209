"""What this board is and how it is doing, read from /proc, /sys and /etc. Loads no numpy."""
