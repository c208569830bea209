"""Finds class names in a file or in the model, and aligns them so that name i is class i."""

from host_tools.samples.class_names.base import ClassNames
from host_tools.samples.class_names.placing import place_names
from host_tools.samples.class_names.sources import find_class_names, read_class_names

__all__ = ["ClassNames", "find_class_names", "place_names", "read_class_names"]
