"""A host's conversation with its devices, for as long as one command runs."""
