"""Whole devices for the installer: this system in namespaces, and Debian in a virtual machine."""
