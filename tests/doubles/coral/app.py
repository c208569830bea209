"""What tests call inside a child process that has another TFLite runtime, or an Edge TPU."""

import os

from sdk.errors import UnavailableError
from sdk.runtimes.backends import open_runner

_held = []


def infer(config, feeds):
    runner = open_runner(config)
    try:
        return runner.run(feeds)
    finally:
        runner.close()


def hold(config):
    _held.append(open_runner(config))


def release():
    _held[-1].close()


def is_refused_after_fork(config):
    if (child := os.fork()) == 0:
        try:
            open_runner(config)
        except UnavailableError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
