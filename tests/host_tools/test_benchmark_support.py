import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import sdk
from agent.state.store_writer import StoreWriter
from benchmarks import report, robustness
from benchmarks.models import MODELS, cache
from benchmarks.models.studies import Round, Study
from tests.lossy import INSIDE, OUTSIDE, install_clipping


def test_the_example_is_small_and_accurate():
    fashion = MODELS["fashion"]()
    assert fashion.path.stat().st_size + fashion.samples.stat().st_size < 3e6
    with np.load(fashion.samples) as samples:
        session = onnxruntime.InferenceSession(fashion.path)
        (scores,) = session.run(["scores"], {"image": samples["image"][:300]})
        assert (scores.argmax(1) == samples["labels"][:300]).mean() > 0.85


def test_a_cached_folder_is_made_once_and_never_kept_half_made(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path)
    made = []

    def fail(folder):
        (folder / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        cache.cached("model", fail)
    with ThreadPoolExecutor(3) as pool:
        folders = set(pool.map(lambda _: cache.cached("model", made.append), range(3)))
    assert len(made) == 1
    assert [list(folder.iterdir()) for folder in folders] == [[]]


def test_speedups_are_against_the_baseline(monkeypatch):
    spent = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    calls = {"fast": lambda: spent.append(1), "slow": lambda: spent.append(4)}
    timings = report.time_interleaved(calls, "slow", rounds=3)
    assert timings == {"fast": report.Timing(1, 4), "slow": report.Timing(4, 1)}


def test_a_missed_target_fails_the_report(capsys):
    assert report.print_report("T", [report.at_least("a", 2.5, 2.5), report.Row("b", "", "1")])
    assert not report.print_report("T", [report.at_most("a|b", 3, 2)])
    assert r"| a\|b | at most 2.00x | 3.00x | **missed** |" in capsys.readouterr().out


def test_robustness_counts_each_conditions_own_loss_and_unchecked_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path))
    install_clipping(StoreWriter(tmp_path), 2)
    calls = Round([{"x": INSIDE}] * 3 + [{"x": OUTSIDE}], lambda ys: np.vstack(ys)[:, 1])
    study = Study("Scaler", "its second value", tmp_path, {}, {"bright": lambda _: calls}, rounds=3)
    model = sdk.load("scaler", follow=False)
    clear = robustness.measure(study, "bright", lambda feeds: 2 * feeds["x"] + 5, model)
    close = robustness.measure(study, "bright", lambda feeds: 3 * feeds["x"], model)
    assert (clear.loss, clear.calls, clear.unchecked_calls) == (5, 4, 1)
    # This interval holds the target, so every round is drawn.
    assert (close.loss, close.calls, close.unchecked_calls) == (1.25, 12, 3)
