"""A fallback that keeps its variant's weights does not send them again."""

import numpy as np
import pytest

import host_tools
from tests.blob_servers import WebStore
from tests.lossy import FALLBACK, make_guarded_version

SIZE = 400_000


@pytest.mark.parametrize("source", ["host", pytest.param("blobs", marks=pytest.mark.full)])
def test_on_a_first_deployment_and_on_an_update(rig, agent, source):
    if source == "blobs":
        host_tools.init(blobs=rig.enter_context(WebStore()).url)
    random = np.random.default_rng(0)
    weights = random.integers(0, 256, SIZE, np.uint8)
    tuned = weights + random.integers(0, 4, SIZE, np.uint8)
    # The fine-tune moves each weight by two bits' worth.
    for factor, values, needed in ((2, weights, SIZE), (3, tuned, SIZE / 4)):
        options = {"racing": ["onnx-int8"], "weights": values.tobytes()}
        bundle = rig.bundle(factor, make=make_guarded_version, **options)
        result = host_tools.deploy(bundle, devices=["cam-1"])
        [outcome] = result.devices
        assert (result.shipment.source, outcome.blob_store_unused) == (source, None)
        assert needed < result.shipment.least_bytes <= outcome.bytes_received < 1.15 * needed
        manifest = agent.store.manifest(agent.store.pointer("scaler").active.version)
        assert agent.store.blobs.is_intact(manifest.variant(FALLBACK).file)
