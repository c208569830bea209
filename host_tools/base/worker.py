"""The child process in which a build converts and runs models."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

from host_tools.base.disk import raise_if_full
from host_tools.base.memory import collect_before_reading
from sdk.base.process import Child, ReplaceableChild
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import ChildError, EdgeError, InferenceError
from sdk.interface import Tensors
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import Runner, RunnerConfig

# A model to run, or else a function that opens it and can be pickled.
Runnable = RunnerConfig | Callable[[], Runner]

# Seconds. The first TFLite conversion also installs its converter.
STEP_LIMIT = 3600
_LOAD_LIMIT = 600
_SAMPLE_LIMIT = 30
# Set order and the way that threads split a sum must not affect a bundle's hash.
_REPEATABLE = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


class LoadError(InferenceError):
    """A runtime failed to load a model, so the inputs are not at fault."""


class BuildWorker:
    """Runs a build's calls in one process, which is slow to start. It restarts after a crash."""

    def __init__(self, progress: Progress = ignore_progress) -> None:
        self.progress = progress
        self._child = ReplaceableChild(partial(Child, _REPEATABLE))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._child.close()

    def call(self, function: Any, *arguments: Any, timeout: float = STEP_LIMIT) -> Any:
        child = self._child.get()
        try:
            return child.call(function, *arguments, timeout=timeout, progress=self.progress)
        except EdgeError as error:
            if isinstance(error, ChildError):  # A library may be left in a bad state.
                self.close()
            raise_if_full(error)
            raise

    def run(self, config: Runnable, feeds: TensorFile, answers: Path) -> TensorFile:
        """Run a model on every sample, and leave its answers in the file `answers`."""
        limit = _LOAD_LIMIT + _SAMPLE_LIMIT * len(feeds)
        result: TensorFile = self.call(_run, config, feeds, answers, timeout=limit)
        return result

    def run_with(self, check: Callable[..., Any], models: Sequence[Runnable], **given: Any) -> Any:
        """Call `check` with a function that runs each of the models, and then with `given`."""
        return self.call(_run_with, check, models, given)


def _run_with(check: Callable[..., Any], models: Sequence[Runnable], given: dict[str, Any]) -> Any:
    with ExitStack() as stack:
        runners = [stack.enter_context(_opened(each)) for each in models]
        return check(*(partial(_run_with_own_inputs, runner) for runner in runners), **given)


def _run_with_own_inputs(runner: Runner, tensors: Tensors) -> Tensors:
    """Run with only the tensors that the runner takes, since it may be a part of a model."""
    return runner.run({x.name: tensors[x.name] for x in runner.inputs if x.name in tensors})


def _run(model: Runnable, feeds: TensorFile, answers: Path) -> TensorFile:
    with _opened(model) as runner:
        return TensorFile.write(answers, map(runner.run, feeds))


def _opened(model: Runnable) -> closing[Runner]:
    return closing(open_model(model) if isinstance(model, RunnerConfig) else model())


def open_model(model: RunnerConfig) -> Runner:
    collect_before_reading(Path(model.path))
    try:
        return open_runner(model)
    except InferenceError as cause:
        raise LoadError(str(cause)) from cause
