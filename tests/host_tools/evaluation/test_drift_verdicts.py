"""From samples to a baseline, and from calls to a verdict in words."""

import itertools
from functools import cache

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from host_tools.evaluation.baseline.building import build_baseline
from sdk.bundle.reading import Reading
from sdk.drift.shifts import FEWEST_CALLS, LONG_WINDOW, SHORT_WINDOW
from sdk.drift.summaries import summarise
from sdk.drift.window import DriftWindow
from sdk.interface import Head, Interface, StateTensor, Table, TensorSpec
from tests.tools import ROOT

SCORES = [Reading("y", "highest")]


@cache
def pictures():
    return np.load(ROOT / "examples" / "fashion.npz")["image"][:1200, None]


def baseline_of(inputs, outputs=None, readings=(), **options):
    outputs = outputs if outputs is not None else np.zeros((len(inputs), 1, 1), np.float32)
    x, y = (TensorSpec(name, "float32", None) for name in "xy")
    samples, answers = (
        [{k: each} for each in side] for k, side in zip("xy", (inputs, outputs), strict=True)
    )
    return build_baseline(Interface((x,), (y,)), samples, answers, readings, **options)


def summaries(baseline, inputs, outputs=None):
    outputs = outputs if outputs is not None else np.zeros((len(inputs), 1, 1), np.float32)
    pairs = zip(inputs, outputs, strict=True)
    return [summarise(baseline.tensors, {"x": x}, {"y": y}) for x, y in pairs]


def verdicts(baseline, calls, names=()):
    """The verdict after each call, with two seconds between them."""
    window = DriftWindow(baseline, names)
    return [window.add(call, 2.0 * at) or window.verdict for at, call in enumerate(calls)]


def words(baseline, inputs, outputs=None, names=()):
    return verdicts(baseline, summaries(baseline, inputs, outputs), names)[-1].words


@pytest.fixture(scope="module")
def fashion():
    baseline = baseline_of(pictures()[:300])
    return baseline, summaries(baseline, pictures()[300:])


def blurred(images):
    return sum(np.roll(images, (y, x), (-2, -1)) for y in (-1, 0, 1) for x in (-1, 0, 1)) / 9


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda x: x / 4, "much darker"),
        (blurred, "blurrier"),
        (lambda x: 0.4 * x + 0.45, "much less contrast"),
        (lambda x: 0 * x, "the pictures are black"),
        (lambda x: 0 * x + 1, "the pictures are blank"),
        (lambda x: np.nan * x, "input 'x' holds NaN or infinity"),
        (lambda x: x[[0] * len(x)], "the picture is frozen"),
    ],
)
def test_a_change_is_flagged_after_long_calm_and_clears_again(fashion, spoil, said):
    baseline, ordinary = fashion
    spoilt = summaries(baseline, spoil(pictures()[300:360]))
    seen = verdicts(baseline, [*ordinary[:150], *spoilt, *ordinary[200 : 200 + SHORT_WINDOW + 4]])
    states = [state for state, _ in itertools.groupby(each.state for each in seen)]
    assert states == ["too_few_calls", "steady", "drifted", "steady"]
    assert [seen[FEWEST_CALLS - 1].state, seen[149].state] == ["steady", "steady"]
    assert said in seen[209].words


@pytest.mark.parametrize("samples", [FEWEST_CALLS, 300])
@pytest.mark.parametrize("scene", [1, 5, 40])
def test_ordinary_calls_raise_no_alarm_even_if_scenes_last(samples, scene):
    random, baseline = np.random.default_rng(scene), baseline_of(pictures()[:samples])
    ordinary = summaries(baseline, pictures()[300:700])
    frames = (call for call in ordinary for _ in range(random.geometric(1 / scene)))
    # A sensor's noise makes the frames of a scene differ.
    calls = [replace(call, fingerprint=at) for at, call in zip(range(600), frames, strict=False)]
    assert {each.state for each in verdicts(baseline, calls)} == {"too_few_calls", "steady"}


def test_the_same_dim_figures_are_drift_in_many_scenes_and_chance_in_one(fashion):
    baseline, ordinary = fashion
    by_light = sorted(ordinary, key=lambda call: call.tensors[0].figures["brightness"])
    still = [replace(by_light[40], fingerprint=at) for at in range(LONG_WINDOW)]
    assert verdicts(baseline, still)[-1].state == "steady"
    dim = summaries(baseline, pictures()[300:428] * 0.45)
    assert verdicts(baseline, dim)[-1].words == "darker"


def test_a_certain_but_small_shift_does_not_matter():
    same_light = pictures() * (0.2 / pictures().mean(axis=(1, 2, 3, 4), keepdims=True))
    assert words(baseline_of(same_light[:100]), same_light[100:228] * 0.85) == ""


def scores(classes, width):
    return (8 * np.eye(width, dtype=np.float32)[classes])[:, None]


@pytest.mark.parametrize(("width", "usual"), [(10, "10%"), (1000, "at most 2%")])
def test_a_class_that_takes_over_is_named_and_the_baseline_stays_small(width, usual):
    random, inputs = np.random.default_rng(0), pictures()
    baseline = baseline_of(inputs[:300], scores(np.arange(300) * 7 % width, width), SCORES)
    assert len(msgspec.json.encode(baseline, order="deterministic")) < 2500
    classes, names = random.integers(width, size=128), [f"thing {n}" for n in range(width)]
    assert words(baseline, inputs[300:428], scores(classes, width), names) == ""
    said = words(baseline, inputs[300:428], scores(0 * classes + 3, width), names)
    assert said == f"100% of answers are 'thing 3', up from {usual}"


def test_a_label_that_comes_on_is_named():
    chances = np.float32(np.random.default_rng(0).random((300, 1, 1)) < 0.1)
    baseline = baseline_of(pictures()[:300], chances, [Reading("y", "labels", normalised=True)])
    said = words(baseline, pictures()[300:364], np.ones((64, 1, 1), np.float32))
    assert said == f"100% of answers say yes to label 0, up from {chances.mean():.0%}"


def test_a_detector_that_goes_blind_is_put_in_numbers():
    def boxes(counts):
        rows = np.float32([[10 * n, 0, 10 * n + 9, 9, 0.9, 0] for n in range(30)])
        return [rows[None, :count] for count in counts]

    random, inputs = np.random.default_rng(0), pictures()
    reading = Reading("y", "boxes", head=Head(Table("y"), corners=True, classes=0))
    baseline = baseline_of(inputs[:100], boxes(random.poisson(10, 100)), [reading])
    said = [words(baseline, inputs[100:164], boxes(random.poisson(n, 64))) for n in (10, 1, 0)]
    assert said == ["", "finds a tenth as many boxes", "finds no boxes"]


def test_audio_tokens_and_columns_have_words_of_their_own():
    random = np.random.default_rng(0)
    tones = np.sin(np.arange(512) * random.uniform(0.1, 0.4, (200, 1, 1)))
    sounds = np.float32(tones * random.uniform(0.1, 0.3, (200, 1, 1)))
    heard = baseline_of(sounds[:100])
    said = [words(heard, sounds[100:] * gain) for gain in (1, 0.1, 0)]
    assert said == ["", "much quieter", "the audio is silent"]

    def texts(length):
        lengths = random.integers(length, 2 * length, (100, 1, 1))
        return random.integers(100, 9000, (100, 1, 64)) * (np.arange(64) < lengths)

    read = baseline_of(texts(24), lookups=["x"])
    assert [words(read, texts(n)) for n in (24, 6)] == ["", "input 'x' is a quarter as long"]

    rows = np.float32(random.normal([0, 1000, 5], [1, 100, 0], (200, 1, 3)))
    table = baseline_of(rows[:100])
    said = [words(table, rows[100:] + shift) for shift in ([0, 0, 0], [0, 500, 0], [0, 0, -1])]
    assert said == ["", "column 1 is much higher", "column 2 is much lower"]
    assert words(table, rows[100:] * [np.nan, 1, 1]) == "more values are missing"


def test_a_variant_s_rounding_does_not_move_an_embedding_s_level():
    values = np.random.default_rng(0).normal(size=(228, 1, 64))
    values = np.float32(values - values.mean(axis=2, keepdims=True))
    baseline, inputs = baseline_of(pictures()[:100], values[:100]), pictures()[100:228]
    assert words(baseline, inputs, values[100:] + 0.02) == ""
    assert words(baseline, inputs, values[100:] * 0.2) == "output 'y' is much less varied"


def test_state_is_left_out():
    specs = [TensorSpec(name, "float32", (1, 2)) for name in ("x", "h", "y", "next")]
    interface = Interface(tuple(specs[:2]), tuple(specs[2:]), state=(StateTensor("next", "h", ()),))
    values = np.float32(np.random.default_rng(0).normal(size=(30, 1, 2)))
    calls = [dict.fromkeys(("x", "h", "y", "next"), each) for each in values]
    assert [each.name for each in build_baseline(interface, calls, calls, ()).tensors] == ["x", "y"]


def test_a_baseline_holds_no_row_and_no_extreme():
    rows = np.float32(np.random.default_rng(0).normal(50, 10, (60, 1, 4)))
    stored = baseline_of(rows).tensors[0].figures
    numbers = {x for each in stored.values() for x in (each.typical, *dict(each.cuts))}
    assert not np.isclose(rows.reshape(-1, 1), list(numbers), rtol=1e-6).any()
    far, farther = rows.copy(), rows.copy()
    far[7], farther[7] = 1e3, 1e6
    assert baseline_of(far).tensors[0] == baseline_of(farther).tensors[0]


def test_few_samples_and_copies_of_them_are_not_summarised():
    baseline = baseline_of(np.concatenate([pictures()[:10]] * 20))
    assert (baseline.samples, baseline.tensors) == (10, ())
    assert DriftWindow(baseline).verdict.state == "too_few_samples"
    assert DriftWindow(None).verdict.state == "no_samples"


def test_a_flattened_picture_has_no_figures_by_position():
    baseline = baseline_of(pictures()[:100].reshape(100, 1, -1))
    assert set(baseline.tensors[0].figures) == {"level", "spread"}


def test_frames_of_one_video_count_as_few_samples():
    dusk = pictures()[:1] * np.linspace(1, 0.3, 200, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
    assert baseline_of(dusk).independent < 10 < 150 < baseline_of(pictures()[:200]).independent
