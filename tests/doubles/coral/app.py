"""What tests call inside a child process that has another TFLite runtime, or an Edge TPU."""

from sdk.runtimes import open_runner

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
