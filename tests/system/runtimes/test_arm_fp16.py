"""Requests for fp16 on this computer, whose cores have none. test_emulated_pi.py has the rest."""

import base64

import numpy as np
import pytest

from sdk.errors import UnavailableError
from sdk.hardware.board import read_board
from sdk.runtimes.backends import BACKENDS, open_runner
from sdk.runtimes.litert import backend as litert
from sdk.runtimes.litert.fp16_hint import has_hint, with_hint, without_hint
from sdk.runtimes.runner import RunnerConfig

DOUBLING = base64.b64decode(litert._DOUBLING_MODEL)
without_fp16 = pytest.mark.skipif("asimdhp" in read_board().features, reason="it has fp16")


@without_fp16
@pytest.mark.parametrize("runtime", [each.runtime for each in BACKENDS if each.arm_fp16])
def test_no_runtime_computes_in_fp32_instead(runtime):
    config = RunnerConfig(path="", runtime=runtime, provider="cpu", threads=1, precision="fp16")
    with pytest.raises(UnavailableError, match="no fp16 arithmetic"):
        open_runner(config)


@without_fp16
def test_a_litert_that_ignores_the_hint_is_found_out():
    config = RunnerConfig(path="", runtime="litert", provider="cpu", threads=1, precision="fp16")
    with pytest.raises(UnavailableError, match="computes in fp32"):
        litert.open_runner(config)


def test_the_hint_is_what_the_schema_reads_and_changes_nothing_else(tmp_path):
    tools = pytest.importorskip("ai_edge_litert.tools.flatbuffer_utils")

    def metadata(data):
        model = tools.read_model_from_bytearray(data)
        return [(each.name, bytes(model.buffers[each.buffer].data)) for each in model.metadata]

    hinted, entry = with_hint(DOUBLING), (b"reduced_precision_support", b"fp16accfp16")
    assert metadata(hinted) == [entry]
    assert hinted.endswith(DOUBLING) and (len(hinted) - len(DOUBLING)) % 64 == 0
    assert entry not in metadata(without_hint(hinted))
    assert metadata(with_hint(hinted)) == [*metadata(without_hint(hinted)), entry]

    path = tmp_path / "hinted.tflite"
    path.write_bytes(hinted)
    assert has_hint(path)
    runner = open_runner(RunnerConfig(path=str(path), runtime="litert", provider="cpu", threads=1))
    assert runner.run({"x": np.float32([1 + 2**-13, 2])})["y"].tolist() == [2 + 2**-12, 4]
