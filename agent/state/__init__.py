"""What the agent keeps on disk: the ledger of entries, and the store that apps read."""
