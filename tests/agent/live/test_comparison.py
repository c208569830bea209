"""How a call to one version becomes a call to another, and what bounds that other version."""

import numpy as np
import pytest
from msgspec.structs import replace

from agent.live.comparison.inputs import Translator
from agent.live.comparison.pairs import list_pairs
from sdk.bundle.reading import Reading, Rule
from sdk.hardware.capability import Capability
from sdk.interface import Interface, Preparation, StateTensor, TensorSpec
from sdk.processing.images import prepare_image
from sdk.runtimes.backends import BACKENDS
from sdk.store.race_results import Race
from sdk.store.reader import Store
from tests.bundles import install
from tests.serving import run_app

PLAIN = Preparation("x", 8, 8, "nchw", "rgb", "crop", 1 / 255, (0.0,), (1.0,), crop_share=0.8)
FRAME = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)


def taking(preparation, dtype="float32"):
    shape = prepare_image(FRAME, preparation).shape
    return Interface((TensorSpec(preparation.input, dtype, shape),), (), preparation)


def test_a_picture_is_prepared_as_the_other_version_would_have_it():
    other = replace(PLAIN, input="pixels", layout="nhwc", channels="bgr", scale=1.0)
    other = replace(other, mean=(100.0, 110.0, 120.0), std=(2.0, 2.0, 2.0))
    translator = Translator(taking(PLAIN), taking(other))
    assert translator.obstacle() is None
    got = translator.translate({"x": prepare_image(FRAME, PLAIN)})["pixels"]
    np.testing.assert_allclose(got, prepare_image(FRAME, other), atol=0.26)


@pytest.mark.parametrize("change", [{"fit": "stretch"}, {"crop_share": 1.0}, {"width": 16}])
def test_what_the_first_preprocessing_cut_away_is_not_made_up(change):
    translator = Translator(taking(PLAIN), taking(replace(PLAIN, **change)))
    assert "different parts" in translator.obstacle()


def test_no_state_crosses_to_another_version():
    x, old, new = (TensorSpec(*it) for it in zip("xhh", ["float32"] * 3, [(4,), (2,), (3,)]))
    called = Interface((x, old), (), state=(StateTensor("out", "h", (2,)),))
    other = Interface((x, new), (), state=(StateTensor("out", "h", (3,)),))
    feeds = {"x": np.ones(4, np.float32), "h": np.ones(2, np.float32)}
    assert Translator(called, other).translate(feeds)["h"].tolist() == [0, 0, 0]
    wider = Interface((replace(x, shape=(5,)),), ())
    assert "x: float32 (5)" in Translator(called, wider).obstacle()


def test_the_accelerator_is_left_to_the_apps(tmp_path):
    for factor in (2, 3):
        install(tmp_path, factor, readings=(Reading("y", Rule.VALUES),))
    pointer = Store(tmp_path).pointer("scaler")
    on_cpu = pointer.active.race.selected
    on_tpu = replace(on_cpu, runtime="litert", provider="edgetpu")

    def pair(*candidates, capabilities=()):
        shadow = replace(pointer.active, race=Race(candidates))
        [found] = list_pairs(
            Store(tmp_path), "scaler", pointer.previous, shadow, capabilities, is_shadow=True
        )
        return found

    assert pair(on_tpu, on_cpu).other.candidate == on_cpu
    assert "the accelerator is left to the apps" in pair(on_tpu).obstacle
    # Under --require nothing raced on the CPU, but the float file is there.
    runs = (on_cpu.runtime, "cpu")
    backends = [(each.runtime, each.provider) for each in BACKENDS]
    required = pair(on_tpu, capabilities=[Capability(*it, it == runs) for it in backends])
    assert (required.obstacle, required.other.candidate.key) == (None, on_cpu.key)


def test_a_version_gets_half_of_the_free_memory_and_no_more():
    code = """
import numpy
from agent.live.comparison import replay
replay.available_memory = lambda: 200e6
replay._limit_memory()
numpy.empty(50_000_000, "uint8")
try:
    numpy.empty(150_000_000, "uint8")
except MemoryError:
    print("refused")
"""
    assert "refused" in run_app(code).stdout
