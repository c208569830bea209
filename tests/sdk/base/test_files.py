import errno
import os
import stat
from pathlib import Path

import pytest

from sdk.base import files
from sdk.base.files import write_atomically
from sdk.base.text import file_trouble


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("\N{ROBOT FACE}" * 63)
    write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    (tmp_path / "folder").mkdir()
    for name, said in (("absent/m", "Check the path"), ("folder", "Give a file")):
        with pytest.raises(OSError, match=name) as caught:
            write_atomically(tmp_path / name, b"new")
        assert f"'{tmp_path / name}'" in file_trouble(caught.value)
        assert said in file_trouble(caught.value)
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]


def test_a_share_that_cannot_flush_folders_still_takes_files(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    write_atomically(tmp_path / "m", b"new")
    code = errno.EIO
    with pytest.raises(OSError, match=os.strerror(code)):
        write_atomically(tmp_path / "m", b"newer")


def test_on_windows_a_rename_waits_for_a_reader(tmp_path, monkeypatch):
    refusals, rename = [PermissionError(), PermissionError()], Path.replace

    def replace(source, destination):
        if refusals:
            raise refusals.pop()
        return rename(source, destination)

    monkeypatch.setattr(files, "_IS_WINDOWS", True)
    monkeypatch.setattr(Path, "replace", replace)
    write_atomically(tmp_path / "m", b"new")
    assert (tmp_path / "m").read_bytes() == b"new" and not refusals
