import multiprocessing
import signal
import stat

import pytest

from sdk.base.locks import is_locked, locked
from sdk.captures import folder as module
from sdk.captures.folder import CaptureFolder, NoRoomError, evictions
from sdk.captures.record import KEPT, UNCERTAIN, Held, Waiting
from sdk.limits import CAPTURE_FREE_DISK_BYTES, GIB, MAX_CAPTURE_FOLDER_BYTES, MIB


def held(number, kind, size, model="a"):
    return Held(number, kind, model, size, f"{number:032}")


def test_the_folder_is_private_and_appears_with_its_first_capture(tmp_path):
    folder = CaptureFolder(tmp_path / "store")
    assert folder.waiting() == () and not list(tmp_path.iterdir())
    for _ in range(2):  # An app that misses the agent's answer sends the capture again.
        folder.add("ocr/rec", KEPT, b"first")
    (folder.path / ".cut.short.tmp").write_bytes(b"by a power cut")
    folder.add("ocr/rec", UNCERTAIN, b"second")
    assert folder.waiting() == (Waiting("ocr/rec", kept=1, uncertain=1, size=11),)
    assert not list(folder.path.glob("*.tmp"))
    paths = (folder.path, *folder.path.glob("*.capture"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]


def test_a_folder_of_the_same_name_is_told_from_the_agents(tmp_path):
    folder = CaptureFolder(tmp_path / "camera")
    assert not folder.holds_other_files()
    folder.add("a", KEPT, b"first")
    (folder.path / ".cut.short.tmp").touch()
    assert not folder.holds_other_files()
    (folder.path / "monday.jpg").touch()
    assert folder.holds_other_files()


def test_kept_inputs_push_automatic_ones_out_and_never_give_way(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_CAPTURES", 3)
    folder = CaptureFolder(tmp_path / "store")
    for number, kind in enumerate((KEPT, UNCERTAIN, UNCERTAIN, UNCERTAIN, KEPT)):
        folder.add("a", kind, bytes([number]))
    assert [folder.read(each, 0, 1)[0] for each in folder.held()] == [0, 3, 4]
    folder.add("a", KEPT, b"5")
    for kind in (KEPT, UNCERTAIN):
        with pytest.raises(NoRoomError, match="edge collect"):
            folder.add("a", kind, b"6")
    assert [each.kind for each in folder.held()] == [KEPT] * 3


def test_the_model_that_takes_most_room_gives_way_first():
    quarter = MAX_CAPTURE_FOLDER_BYTES // 4
    full = [held(0, UNCERTAIN, quarter, "rare"), *(held(n, UNCERTAIN, quarter) for n in (1, 2, 3))]
    assert evictions(full, held(4, KEPT, 1), 100 * GIB) == [full[1]]


def test_captures_never_fill_the_disk():
    old, new = [held(0, UNCERTAIN, 2 * MIB), held(1, KEPT, 9 * MIB)], held(2, KEPT, 3 * MIB)
    assert evictions(old, new, CAPTURE_FREE_DISK_BYTES + 3 * MIB) == []
    assert evictions(old, new, CAPTURE_FREE_DISK_BYTES + MIB) == old[:1]
    with pytest.raises(NoRoomError, match="disk"):
        evictions(old, new, CAPTURE_FREE_DISK_BYTES)


@pytest.mark.parametrize("model", ["../a", "a/../b", "a\n", ""])
def test_a_name_cannot_lead_out_of_the_folder(model):
    assert Held.parse(f"{0:012}+kept+{model}+1+{0:032}.capture") is None


def test_a_child_that_is_forked_during_a_write_does_not_keep_the_lock(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    with locked(tmp_path / "lock", 0):
        child.start()
    try:
        assert not is_locked(tmp_path / "lock")
    finally:
        child.kill()
        child.join()
