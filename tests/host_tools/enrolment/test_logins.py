"""Who gets which login at a stock broker."""

import ssl
from functools import partial
from pathlib import Path

import pytest

import host_tools
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import read_secret
from host_tools.fleet.logins import Credentials
from host_tools.hub.config import read_hub_config
from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.setup.device_config import read_config
from tests.processes import Mosquitto, free_port
from tests.tools import edge

OWN = Credentials("other", "its own")
HOLDERS = {
    "device": (partial(host_tools.add_device, "cam-1"), read_config),
    "image": (partial(host_tools.create_join_token, "cam", target="rpi"), read_config),
    "key": (partial(host_tools.add_key, "viewer", watch=True), read_secret),
}


@pytest.fixture(autouse=True)
def owner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Mosquitto(tmp_path) as mosquitto:
        Fleet.open().set_broker(Broker(mosquitto.broker.url, username="owner", password="sesame"))
        yield


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("options", "password"), [({"credentials": OWN}, "its own"), ({"share_login": True}, "sesame")]
)
def test_the_owners_login_is_handed_out_only_by_name(holder, options, password):
    write, read = HOLDERS[holder]
    both = {"credentials": OWN, "share_login": True}
    for unclear in (both,) if holder == "device" else ({}, both):
        with pytest.raises(InputError, match="--share-login"):
            write(output="out", **unclear)
    assert not Path("out").exists()
    write(output="out", **options)
    assert read(Path("out")).broker.password == password


def test_a_device_without_a_login_gets_a_config_that_says_so():
    for _ in range(2):
        notes = host_tools.add_device("cam-1", output="cam.toml").notes
        assert read_config(Path("cam.toml")).broker.password is None
        assert any("holds no login yet" in note for note in notes)


def test_a_hub_logs_in_as_its_owner_until_it_has_a_login_of_its_own():
    assert any("your own login" in note for note in host_tools.init_hub("hub.toml").notes)
    host_tools.init_hub("hub.toml", credentials=OWN)
    assert not any("your own login" in note for note in host_tools.init_hub("hub.toml").notes)
    assert read_hub_config(Path("hub.toml")).broker.password == "its own"


def test_an_upgrade_leaves_a_device_its_login():
    host_tools.add_device("cam-1", output="first.toml", credentials=OWN)
    upgrade = host_tools.add_device("cam-1", output="upgrade.toml")
    assert "[broker]" not in Path("upgrade.toml").read_text().splitlines()
    assert any("keeps its link" in note for note in upgrade.notes)
    host_tools.add_device("cam-1", output="first.toml")
    assert read_config(Path("first.toml")).broker.password == "its own"
    host_tools.add_device("cam-1", output="first.toml", share_login=True)
    with pytest.raises(InputError, match="--share-login"):
        host_tools.add_device("cam-1", output="first.toml")


def test_the_owners_alpn_reaches_every_holder_and_the_handshake(monkeypatch):
    monkeypatch.setattr("host_tools.fleet.sync.sync", lambda *_, **__: None)
    host_tools.init_hub("hub.toml")
    url = f"mqtts://127.0.0.1:{free_port()}"
    edge("init", "--broker", url, "--alpn", "x-amzn-mqtt-ca", "--no-check")
    for name, (write, read) in HOLDERS.items():
        write(output=name)
        assert read(Path(name)).broker.alpn == "x-amzn-mqtt-ca"
    broker = read_hub_config(host_tools.init_hub("hub.toml").config).broker
    hello = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        broker.tls_context().wrap_bio(ssl.MemoryBIO(), hello, False, broker.host).do_handshake()
    assert b"x-amzn-mqtt-ca" in hello.read()
    with pytest.raises(InputError, match="Use mqtts://"):
        Broker("mqtt://127.0.0.1", alpn="mqtt").check()
