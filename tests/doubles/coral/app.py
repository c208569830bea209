"""What tests call inside a child process that has another TFLite runtime, or an Edge TPU."""

import os

from sdk.errors import UnavailableError
from sdk.runtimes.backends import open_runner

_held = []


def infer(launch, feeds):
    runner = open_runner(launch)
    try:
        return runner.run(feeds)
    finally:
        runner.close()


def hold(launch):
    _held.append(open_runner(launch))


def release():
    _held[-1].close()


def is_refused_after_fork(launch):
    if (child := os.fork()) == 0:
        try:
            open_runner(launch)
        except UnavailableError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
