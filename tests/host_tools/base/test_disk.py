"""A full disk is blamed on neither the model nor the host's databases."""

import errno
import os
import sqlite3
import subprocess
from functools import partial
from pathlib import Path

import pytest

from host_tools.base.worker import BuildWorker
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.process import python_command
from sdk.errors import EdgeError
from tests.bundles import scaler

resource = pytest.importorskip("resource")


@pytest.mark.parametrize(
    ("line", "room"),
    [
        ("build m.onnx -o m.edge", 200_000),
        pytest.param("quantize m.onnx --mode fp16 -o q.onnx", 200_000, marks=pytest.mark.full),
        ("bench --history", 100),
        ("device list", 100),
    ],
)
def test_a_command_fails_and_names_the_disk(tmp_path, line, room):
    Fleet.open()
    (tmp_path / "m.onnx").write_bytes(scaler(2, padding=bytes(400_000)))
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    command = python_command("host_tools.cli.main", *line.split())
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, preexec_fn=limit
    )
    said = done.stderr.partition("Error:")[2]
    assert done.returncode == 1 and " disk" in said, done.stderr
    assert "Export" not in said and "aside" not in said
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_step_without_room_is_no_error_that_a_build_passes_over():
    with BuildWorker() as worker, pytest.raises(OSError, match="No space") as raised:
        worker.call(Path.write_bytes, Path("/dev/full"), b"weights")
    assert raised.value.errno == errno.ENOSPC


def test_only_a_damaged_database_is_to_be_moved_aside(monkeypatch):
    fleet, connect = Fleet.open(), sqlite3.connect

    def cramped(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", cramped)
        with pytest.raises(EdgeError, match="Free some of the disk"), open_history(fleet):
            pass
    (fleet.folder / "history.sqlite").write_bytes(b"no database" * 100)
    with pytest.raises(EdgeError, match="move it aside"), open_history(fleet):
        pass
