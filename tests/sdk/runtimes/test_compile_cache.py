import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from sdk.checks.runner_checks import expect, feeds, pair_config
from sdk.runtimes import compile_cache
from sdk.runtimes.backends import find_backend, open_runner


@pytest.fixture
def runner_config(tmp_path):
    made = pair_config(find_backend("onnxruntime", "cpu"), "onnx-fp32", tmp_path)
    open_runner(replace(made, cached_graph="write")).close()
    return made


@pytest.fixture
def folder(runner_config):
    [found] = compile_cache.graph_folders(Path(runner_config.cache), "onnxruntime")
    return found


def slow_start(runner_config):
    with closing(open_runner(runner_config)) as runner:
        expect(runner_config, runner.run(feeds(0, 3)), 0, 3)
        return runner.slow_start


def rewrite(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


def test_a_changed_bit_is_noticed(runner_config, folder, caplog):
    assert not compile_cache.is_damaged(folder.parent, "onnxruntime")
    data = bytearray((folder / "graph").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "graph").write_bytes(data)
    assert "is damaged" in slow_start(runner_config) and "is damaged" in caplog.text
    assert compile_cache.is_damaged(folder.parent, "onnxruntime")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b'"runtime_version":"', b'"runtime_version":"0', "is for onnxruntime 01."),
        (b'"processor":"', b'"processor":"other', "is for another processor"),
        (b'"format":1', b'"format":2', "does not load"),
        (b"{", b"", "does not load"),
    ],
)
def test_a_graph_that_was_made_elsewhere_is_passed_over(runner_config, folder, old, new, said):
    rewrite(folder / "receipt.json", old, new)
    assert said in slow_start(runner_config)


def test_having_none_is_no_fault(runner_config, folder):
    shutil.rmtree(folder)
    assert slow_start(runner_config) is None and not compile_cache.is_damaged(
        folder.parent, "onnxruntime"
    )


def test_a_failed_write_leaves_the_last_graph(runner_config, folder):
    with pytest.raises(OSError, match="full"):  # noqa: SIM117
        with compile_cache.CompileCache(runner_config, "1").writing() as path:
            path.write_bytes(b"half")
            raise OSError("full")
    assert list(folder.parent.iterdir()) == [folder] and slow_start(runner_config) is None


def test_a_receipt_reaches_the_disk_only_after_its_files(runner_config, folder, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    open_runner(replace(runner_config, cached_graph="write")).close()
    graph, receipt = ((folder / name).stat().st_ino for name in ("graph", "receipt.json"))
    assert flushed.index(graph) < flushed.index(receipt)
