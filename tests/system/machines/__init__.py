"""Whole devices: this system in namespaces, Debian in a virtual machine, and emulated boards."""
