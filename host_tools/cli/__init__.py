"""The `edge` command. Each command parses its options, calls `host_tools` and prints the result."""
