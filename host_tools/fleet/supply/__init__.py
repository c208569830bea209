"""What devices pull, and who serves it: this host, a hub or a blob store."""
