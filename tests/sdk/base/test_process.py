import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from sdk.base.process import Child, DiskFullError, ReplaceableChild, call_in_child
from sdk.errors import ChildError, InputError
from tests.processes import eventually
from tests.tools import ROOT


def test_a_child_keeps_errors_and_progress_apart_from_what_libraries_print():
    heard = []
    with Child() as child:
        child.call("builtins:print", "noise", timeout=60)
        child.call("sdk.base.process:report_progress", "half", timeout=60, progress=heard.append)
        with pytest.raises(InputError, match="cannot name a model"):
            child.call("sdk.base.formats:check_name", "/", "model", timeout=60)
        with pytest.raises(ChildError, match="ValueError"):
            child.call(int, "x", timeout=60)
        assert child.call(os.getpid, timeout=60) == child.pid
    assert heard == ["half"]


def test_a_crash_and_a_hang_are_errors_that_say_so():
    with Child() as child, pytest.raises(ChildError, match="crashed with SIGSEGV"):
        child.call("ctypes:string_at", 0, timeout=60)
    with Child() as child:
        with pytest.raises(ChildError, match="no answer within"):
            child.call("time:sleep", 600, timeout=0.2)
        assert not child.alive


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_told_by_its_error_number_and_not_by_words():
    with Child() as child:
        with pytest.raises(DiskFullError):
            child.call(Path("/dev/full").write_bytes, b"x", timeout=60)
        with pytest.raises(ChildError) as raised:
            child.call(int, "[Errno 28] No space left on device", timeout=60)
    assert type(raised.value) is ChildError


def test_a_replaceable_child_is_kept_until_it_ends():
    with closing(ReplaceableChild()) as child:
        first = child.get()
        assert child.get() is first
        with pytest.raises(ChildError, match="status 3"):
            first.call("os:_exit", 3, timeout=60)
        second = child.get()
        assert second.call(os.getpid, timeout=60) != first.pid
    assert not second.alive


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "start", ["subprocess.Popen(['sleep', '60'])", "os.fork() or time.sleep(60)"]
)
def test_what_a_child_started_ends_when_it_crashes(start):
    with Child() as child:
        child.call(exec, f"import os, subprocess, time; {start}", {}, timeout=60)
        [left] = psutil.Process(child.pid).children()
        with pytest.raises(ChildError, match="crashed with SIGSEGV"):
            child.call("ctypes:string_at", 0, timeout=30)
        eventually(lambda: has_ended(left), 30)


def test_the_working_folder_is_never_imported_from(tmp_path, monkeypatch):
    for name in ("sdk", "agent", "pickle"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported from the working folder')")
    monkeypatch.chdir(tmp_path)
    assert call_in_child(abs, -1, timeout=60) == 1


def test_a_busy_child_ends_when_its_parent_is_killed():
    code = (
        "from sdk.base.process import Child; child = Child(); child.call(abs, 1, timeout=60);"
        "print(child.pid, flush=True); child.call('time:sleep', 600, timeout=600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    eventually(lambda: has_ended(child))
