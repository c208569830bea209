"""Runs a stateful model on its own state, as a stream does. Runs in the worker."""

from dataclasses import dataclass

from msgspec.structs import replace

from host_tools.base.worker import Runnable, open_model
from sdk.errors import InferenceError
from sdk.interface import Interface, Tensors, shape_fits
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.runtimes.state import next_state


@dataclass(frozen=True)
class ClosedLoop:
    """A `Runnable`. A call that holds the state starts a sequence, and any other continues it."""

    # A function's runner must give the state among its outputs.
    model: Runnable
    interface: Interface

    def __call__(self) -> Runner:
        model, interface = self.model, self.interface
        if isinstance(model, RunnerConfig):
            return _LoopRunner(open_model(with_state_outputs(model, interface)), model, interface)
        return _LoopRunner(runner := model(), runner, interface)


def with_state_outputs(config: RunnerConfig, interface: Interface) -> RunnerConfig:
    lacking = {each.output for each in interface.state} - {spec.name for spec in config.outputs}
    added = (spec for spec in interface.outputs if spec.name in lacking)
    return replace(config, outputs=(*config.outputs, *added))


class _LoopRunner(Runner):
    def __init__(self, runner: Runner, shown: Runner | RunnerConfig, interface: Interface) -> None:
        self.inputs, self.outputs = shown.inputs, shown.outputs
        self._runner, self._links = runner, interface.state
        self._state: Tensors = {}

    def run(self, feeds: Tensors) -> Tensors:
        feeds = self._state | feeds
        for spec in self.inputs:
            if spec.name not in feeds or not shape_fits(feeds[spec.name].shape, spec.shape):
                raise InferenceError(f"the state of the last step does not fit the input {spec}")
        outputs = self._runner.run(feeds)
        self._state = next_state(self._links, outputs)
        return {spec.name: outputs[spec.name] for spec in self.outputs if spec.name in outputs}

    def close(self) -> None:
        self._runner.close()
