"""The providers that only some builds of ONNX Runtime have: XNNPACK and OpenVINO."""

from __future__ import annotations

import threading
from typing import Any

from sdk.base.text import one_line
from sdk.errors import UnavailableError
from sdk.interface import Tensors
from sdk.runtimes.forking import ProcessClaim
from sdk.runtimes.ort.graph_share import measure_share
from sdk.runtimes.ort.runner import OrtRunner
from sdk.runtimes.ort.session import (
    open_session,
    provider_options,
    require_provider,
    session_options,
)
from sdk.runtimes.runner import RunnerConfig, check_32_bits

_claim = ProcessClaim("This provider of ONNX Runtime")


class ProviderRunner(OrtRunner):
    def __init__(self, ort: Any, config: RunnerConfig) -> None:
        require_provider(ort, config.provider)
        _claim.make()
        self._ort, self._config = ort, config
        self._chain = [(config.provider, provider_options(config.provider, config.threads))]
        # Each call takes all of the threads, so calls take turns.
        self._lock = threading.Lock()
        try:
            options = session_options(ort, config.threads, config.settings, config.provider)
            session = open_session(ort, config.path, options, self._chain)
        except Exception as cause:
            # Mostly an operator that it lacks, which no second try would change.
            raise UnavailableError(
                f"ONNX Runtime cannot load the model on {config.provider}: {one_line(cause)}"
            ) from cause
        super().__init__(config, session)

    def run(self, feeds: Tensors) -> Tensors:
        _claim.make()
        if self._config.provider == "openvino":
            for name, array in feeds.items():
                check_32_bits(name, array, "the openvino provider")
        with self._lock:
            return super().run(feeds)

    def graph_share(self, feeds: Tensors) -> float | None:
        return measure_share(self._ort, self._config, self._chain, feeds)
