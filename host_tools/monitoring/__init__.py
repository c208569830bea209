"""`edge status`, `edge logs` and `edge doctor`: how the devices and this host are doing."""
