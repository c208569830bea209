"""Sets up a fleet and its keys, and enrols devices over ssh, by file or from a disk image."""
