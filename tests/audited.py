"""Versions of `y = x * factor` whose int8 passes its race, and is wrong on large live inputs."""

import numpy as np
from msgspec.structs import replace

from sdk.bundle.guard import CheckedRange
from sdk.bundle.manifest import decode_manifest, encode_manifest
from sdk.bundle.reading import Reading, Rule
from tests.bundles import scaler
from tests.lossy import FALLBACK, make_clipping
from tests.serving import _model, clipping


def make_audited(folder, factor, original=True, **fields):
    """As `make_version`. The int8 clips at 10, though its guard admits up to 100."""
    files = {"onnx-int8": clipping(factor), FALLBACK: scaler(factor)}
    if original:  # It takes a long way round, so that it loses the race.
        nodes = [("Neg", f"x{n or ''}", f"x{n + 1}") for n in range(400)]
        files.update(_model([*nodes, ("Mul", "x400 factor", "y")], factor=factor))
    readings = (Reading("y", Rule.VALUES, limit=1.0, spread=(10.0,)),)
    manifest = decode_manifest(make_clipping(folder, factor, files, readings=readings, **fields))
    ranges = (CheckedRange("x", (), (0.0,), (100.0,)),)
    variants = (
        replace(each, guard=replace(each.guard, ranges=ranges)) if each.guard else each
        for each in manifest.variants
    )
    return encode_manifest(replace(manifest, variants=tuple(variants)))


class Caller:
    """Calls a model on ever new inputs. `ordinary` ones are within what the int8 gets right."""

    def __init__(self, model):
        self.model, self._random = model, np.random.default_rng(0)

    def ordinary(self):
        self._call(0, 10)

    def large(self):
        self._call(20, 100)

    def _call(self, low, high):
        for x in self._random.uniform(low, high, (80, 8, 4)).astype(np.float32):
            self.model.infer(x)
