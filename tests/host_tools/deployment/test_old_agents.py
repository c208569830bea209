"""Which versions an agent that lists no features is refused."""

import pytest

from host_tools.connection.session.peer import Peer
from host_tools.deployment.old_agents import refuse_old_agents
from host_tools.fleet.devices import Device
from sdk.bundle.release import decode_release
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.hardware.board import Board
from sdk.hardware.capability import Capability
from sdk.protocol.features import FEATURES
from sdk.protocol.messages import Report
from tests.lossy import make_guarded_version

CPU, TPU, OPENVINO = ("onnxruntime", "cpu"), ("litert", "edgetpu"), ("openvino", "cpu")
TENSORRT = ("tensorrt", "tensorrt")
CORAL = {"racing": ["onnx-fp32", "edgetpu-int8"], "accelerators": ("edgetpu",)}
WIDE = {"wide_integers": "it multiplies int64"}


def peer(backends, features=(), name="cam-1"):
    capabilities = tuple(Capability(*each, True) for each in backends)
    report = Report((1, 1), "0.1.0", Board(), capabilities, features=features)
    return Peer(Device(name, SigningKey().public, "local", {}), report=report)


@pytest.mark.parametrize(
    ("version", "backends", "require", "why"),
    [
        ({"racing": ["onnx-int8"]}, [CPU], None, "onnx-int8 cannot do without.*--allow-unguarded"),
        (CORAL, [CPU, TPU], None, "cannot run edgetpu-int8.*--allow-unguarded"),
        (CORAL, [], None, "cannot run edgetpu-int8"),
        (CORAL, [CPU], "edgetpu", "nothing else runs on edgetpu"),
        (WIDE, [CPU, OPENVINO], None, "may try openvino"),
        (WIDE, [CPU, TENSORRT], None, "may try tensorrt"),
        (WIDE, [CPU, ("onnxruntime", "tensorrt")], None, "may try tensorrt"),
        (WIDE, [CPU, ("onnxruntime", "coreml")], None, "may try coreml"),
        ({"draws_noise": True}, [CPU], None, "draws random numbers"),
        (WIDE, [], None, "64-bit integers"),
        ({**WIDE, "allow_unguarded": True}, [CPU, OPENVINO], None, "may try openvino"),
    ],
)
def test_only_an_old_agent_is_refused(tmp_path, version, backends, require, why):
    release = decode_release(make_guarded_version(tmp_path, 2, **version), read=None)
    with pytest.raises(InputError, match=rf"of 'cam-1' is too old.*device add cam-1`.*{why}"):
        refuse_old_agents([peer(backends), peer(backends, FEATURES, "cam-2")], release, require)


@pytest.mark.parametrize(
    ("version", "backends", "require"),
    [
        ({}, [CPU], None),
        ({"accelerators": ("tensorrt",)}, [CPU, TENSORRT], "tensorrt"),
        (CORAL, [CPU], None),
        ({**CORAL, "allow_unguarded": True}, [CPU, TPU], "edgetpu"),
        (WIDE, [CPU], None),
        (WIDE, [CPU, ("onnxruntime", "xnnpack"), ("onnxruntime", "cuda")], None),
        (WIDE, [CPU, ("onnxruntime", "cuda"), TENSORRT], "cuda"),
    ],
)
def test_an_old_agent_gets_what_costs_it_only_speed(tmp_path, version, backends, require):
    release = decode_release(make_guarded_version(tmp_path, 2, **version), read=None)
    assert refuse_old_agents([peer(backends)], release, require) is None
