import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from benchmarks import report
from benchmarks.models import MODELS, cache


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
