"""The release number of the whole package."""

VERSION = "0.1.0"
