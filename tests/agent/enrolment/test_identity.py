from pathlib import Path

import pytest
from msgspec.structs import replace

from agent.enrolment.identity import Hardware, own_identity, read_hardware, save
from agent.link.duplicate_identity import DuplicateIdentityWatch
from agent.service.configuration import settle
from agent.state.ledger import Assignment, Ledger
from sdk.bundle.signing import Signed
from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.protocol.messages import Entry
from sdk.protocol.records import Trace
from sdk.setup.device_config import DeviceConfig, parse_config, render_config

PI = Hardware("10000000aabbccdd", ("dc:a6:32:00:00:01",))


@pytest.fixture
def image(tmp_path):
    return DeviceConfig(
        name="pi",
        fleet="fleet",
        root_key="a" * 64,
        device_key="",
        join_token="b" * 64,
        identity=str(tmp_path / "identity.json"),
        broker=Broker.on_loopback(1),
    )


@pytest.mark.parametrize(
    ("before", "after", "is_clone"),
    [
        (PI, PI, False),
        (PI, replace(PI, addresses=("dc:a6:32:00:00:02",)), False),
        (PI, Hardware(), False),
        (PI, replace(PI, serial="another"), True),
        (Hardware("", ("a", "b")), Hardware("", ("b",)), False),
        (Hardware("", ("a", "b")), Hardware("", ("c",)), True),
    ],
)
def test_a_disk_that_was_booted_gets_a_new_identity_on_another_board(
    image, before, after, is_clone
):
    disowned = []
    first = save(Path(image.identity), replace(own_identity(image, before, list), admitted=True))
    second = own_identity(image, after, lambda: disowned.append(True))
    changes = (second.secret != first.secret, second.name != first.name, not second.admitted)
    assert (*changes, bool(disowned)) == (is_clone,) * 4
    assert own_identity(image, after, list) == second
    assert Path(image.identity).stat().st_mode & 0o077 == 0


def test_a_cut_or_a_damaged_file_leaves_a_device_that_can_join(image, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sdk.base.files.move_durably", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            own_identity(image, PI, list)
    first = own_identity(image, PI, list)
    Path(image.identity).write_bytes(bytes(200))
    assert own_identity(image, PI, list).name != first.name


def test_only_built_in_adapters_with_a_makers_address_count(tmp_path):
    for name, bus, kind in [("eth0", "soc", 0), ("wwan0", "usb1", 0), ("wlan0", "mmc", 1)]:
        adapter = tmp_path / "sys/class/net" / name
        for folder in (adapter, tmp_path / "sys/devices" / bus):
            folder.mkdir(parents=True)
        (adapter / "device").symlink_to(tmp_path / "sys/devices" / bus)
        (adapter / "address").write_text(f"address of {name}\n")
        (adapter / "addr_assign_type").write_text(f"{kind}\n")
    (tmp_path / "proc/device-tree").mkdir(parents=True)
    (tmp_path / "proc/cpuinfo").write_text("Serial\t\t: 0000000000000000\n")
    assert read_hardware(tmp_path) == Hardware("", ("address of eth0",))
    (tmp_path / "proc/device-tree/serial-number").write_text("1422\0")
    assert read_hardware(tmp_path).serial == "1422"


def test_a_clone_keeps_the_models_and_forgets_the_originals_entries():
    entry, signed = Entry("m", 7, "c" * 64, epoch=3), Signed("", "", b"")
    states = ("active", "pending")
    ledger = Ledger(
        assignments={s: Assignment(entry=entry, signed=signed, state=s) for s in states}
    )
    ledger.disown()
    kept = Assignment(entry=Entry("m", 0, "c" * 64), signed=None, state="active")
    assert ledger.assignments == {"active": kept}


def test_a_clone_is_upgraded_under_its_own_name(image):
    held = render_config(image)
    assert settle(held, "pi.toml", None, False).config == image
    identity = own_identity(image, PI, list)
    offer = render_config(replace(identity.applied_to(image), device_key="d" * 64))
    upgraded = parse_config(settle(offer, "offer", held, True).text, "it")
    assert (upgraded.name, upgraded.device_key) == (identity.name, identity.secret)
    assert upgraded.join_token is None
    with pytest.raises(InputError, match="names an image"):
        settle(offer.replace(identity.name, "pi"), "offer", held, True)


def test_a_twin_is_a_run_that_goes_on_connecting():
    watch = DuplicateIdentityWatch()
    traces = [watch.next_trace(), watch.next_trace(), Trace("before", 9), Trace("before", 9)]
    assert not any(watch.reveals(trace, 0) for trace in [*traces, Trace("twin", 1)])
    assert [watch.reveals(Trace("twin", n), 100) for n in (2, 3)] == [True, False]
    assert (watch.has_left(200), watch.present) == (False, True)
    assert (watch.has_left(1000), watch.present) == (True, False)
