"""Runs the agent with shorter waits. Its first argument maps their dotted names to seconds."""

import json
import sys
from importlib import import_module

from agent import cli


def main():
    for name, seconds in json.loads(sys.argv.pop(1)).items():
        module, _, limit = name.rpartition(".")
        limits = vars(import_module(module))
        assert limit in limits, name
        limits[limit] = seconds
    return cli.main()
