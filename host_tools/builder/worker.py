"""The child process in which a build converts and runs models."""

from pathlib import Path
from typing import Any, Self

from sdk.accuracy.tensor_file import TensorFile
from sdk.children import Child, Progress, ignore_progress
from sdk.errors import ChildError
from sdk.runtimes import open_runner
from sdk.runtimes.base import Launch

# Seconds. The first TFLite conversion also installs its converter.
STEP_LIMIT = 3600
_LOAD_LIMIT = 600
_SAMPLE_LIMIT = 30
# Neither the order of a set nor the way a sum is shared among threads may reach a bundle's hash.
_REPEATABLE = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


class Worker:
    """One process serves the whole build, as each is slow to start. A crash gets a new one."""

    def __init__(self, progress: Progress = ignore_progress) -> None:
        self.progress = progress
        self._child: Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def call(self, function: Any, *arguments: Any, timeout: float = STEP_LIMIT) -> Any:
        self._child = self._child or Child(_REPEATABLE)
        try:
            return self._child.call(function, *arguments, timeout=timeout, progress=self.progress)
        except ChildError:
            self.close()
            raise

    def run(self, launch: Launch, feeds: TensorFile, answers: Path) -> TensorFile:
        """Run a model on every sample, and leave its answers in the file `answers`."""
        limit = _LOAD_LIMIT + _SAMPLE_LIMIT * len(feeds)
        result: TensorFile = self.call(_run, launch, feeds, answers, timeout=limit)
        return result


def _run(launch: Launch, feeds: TensorFile, answers: Path) -> TensorFile:
    runner = open_runner(launch)
    try:
        return TensorFile.write(answers, map(runner.run, feeds))
    finally:
        runner.close()
