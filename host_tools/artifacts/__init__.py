"""The versions that this host can send, their deltas, and the blob stores that hold them."""
