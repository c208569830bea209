"""Finds the programs that tests need, and runs the `edge` command."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sdk.base.process import python_command

ROOT = Path(__file__).resolve().parent.parent
# Downloads and environments that outlast a test run.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgeship-tests"


def missing(what):
    """Skip for want of a tool, except in CI, where nothing may be skipped."""
    message = f"{what} is missing; scripts/test installs it"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def program(name):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"]))
    return found or missing(name)


def edge(*arguments, status=0, **options):
    """Run `edge` as a user would, and check its exit status."""
    command = python_command("host_tools.cli.main", *map(str, arguments))
    result = subprocess.run(command, capture_output=True, text=True, timeout=580, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result


def edge_json(*arguments, **options):
    return json.loads(edge(*arguments, "--json", **options).stdout)
