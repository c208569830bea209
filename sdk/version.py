"""The release number of the whole package."""

VERSION = "0.2.0"
