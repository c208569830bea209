import pytest
from msgspec.structs import replace

from agent.service.configuration import settle
from sdk.errors import InputError
from sdk.protocol.broker import TUNNEL_PORT, Broker
from sdk.setup.device_config import DeviceConfig, parse_config, render_config

FIRST = DeviceConfig(
    name="cam-1", fleet="f", root_key="a" * 64, device_key="b" * 64, broker=Broker.on_loopback(1)
)
AGAIN = replace(FIRST, device_key="c" * 64)
EDITED = render_config(FIRST).replace("= 120", "= 30 # Mine.") + "keepalive = 20\n"


def offer(config, held=EDITED, keep_key=False):
    return settle(render_config(config), "offer.toml", held, keep_key)


def test_a_new_device_takes_the_file_as_it_is():
    assert settle(EDITED, "offer.toml", None, False).text == EDITED


def test_an_upgrade_leaves_the_file_untouched():
    assert offer(AGAIN, keep_key=True)[1:] == (EDITED, ())
    by_file = offer(replace(FIRST, device_key=""))
    assert by_file.text == EDITED
    assert "[broker]" in by_file.notes[0]


def test_a_file_with_a_key_or_a_setting_of_its_own_is_obeyed():
    settled = offer(replace(AGAIN, http="127.0.0.1:8000"))
    config = parse_config(settled.text, "text")
    assert (config.device_key, config.http) == (AGAIN.device_key, "127.0.0.1:8000")
    assert (config.call_timeout, config.broker.keepalive) == (30, 20)
    assert "device_key, http" in settled.notes[0]
    assert AGAIN.device_key not in settled.notes[0]


def test_only_a_later_choice_replaces_the_broker():
    stock = Broker("mqtts://broker.example")
    moved = offer(replace(AGAIN, broker=stock, broker_revision=5), keep_key=True)
    assert (moved.config.broker, moved.config.call_timeout) == (stock, 30)
    assert moved.config.device_key == FIRST.device_key
    assert offer(FIRST, moved.text).config.broker == stock
    assert offer(replace(FIRST, broker=None, broker_revision=9), moved.text).config.broker == stock


@pytest.mark.parametrize(
    ("change", "held", "words"),
    [
        ({"fleet": "other"}, EDITED, "another fleet.*--purge"),
        ({"name": "cam-2"}, EDITED, "enrolled as 'cam-1'"),
        ({"device_key": ""}, None, "edge device remove cam-1"),
        ({"store": "/home/me/store"}, None, "outside the home"),
        ({"store": "store"}, None, "whole path"),
        ({}, "name = ", "/etc/edgeship/agent.toml"),
    ],
)
def test_refusals(change, held, words):
    with pytest.raises(InputError, match=words):
        offer(replace(FIRST, **change), held)


def test_a_tunnel_gets_its_password_and_keeps_its_edits():
    tunnel = replace(Broker.on_loopback(TUNNEL_PORT), username="cam-1", password="sesame")
    offered = replace(AGAIN, broker=tunnel)
    given = offer(offered, keep_key=True)
    assert given.config.broker == replace(tunnel, url=FIRST.broker.url, keepalive=20)
    assert "sesame" not in given.notes[0]
    stock = replace(FIRST, broker=Broker("mqtts://broker.example", username="its own"))
    assert offer(offered, render_config(stock), keep_key=True).config == stock
