"""Runs the agent with shorter waits. Its first argument maps their dotted names to seconds."""

import json
import sys
from unittest.mock import patch

from agent import cli


def main():
    for name, seconds in json.loads(sys.argv.pop(1)).items():
        patch(name, seconds).start()  # Which raises if there is no such name.
    return cli.main()
