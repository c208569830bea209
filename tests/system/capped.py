"""Runs the real entry points inside one child process that has little memory, time and right."""

import contextlib
import ctypes
import io
import json
import os
import resource
import time

import sdk
from agent import cli
from host_tools.base.worker import BuildWorker
from host_tools.builder import pipeline
from host_tools.cli import app
from sdk.limits import MIB

MEMORY_BYTES = 768 * MIB
# For each call. It counts the processor's time, so a busy computer does not use it up.
CPU_SECONDS = 30
_NO_NEW_PRIVILEGES, _CAPABILITIES_VERSION = 38, 0x20080522


def confine(folder):
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    # Without its capabilities, root too is bound by permissions.
    libc = ctypes.CDLL(None)
    assert libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.capset((ctypes.c_int * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_int * 6)()) == 0
    worker = BuildWorker()  # One for all builds, which saves each its start.
    pipeline.BuildWorker = lambda progress: contextlib.nullcontext(worker)


def capped(function, *arguments):
    _, most = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS, most))
    return function(*arguments)


def command(line):
    """The exit status and the JSON of `edge ...` or `edge-agent ...`."""
    name, *arguments = line.split()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        status = {"edge": app.run, "edge-agent": cli.main}[name]([*arguments, "--json"])
    output.seek(0)
    return status, json.load(output)


def load(path):
    return sdk.load(path).version
