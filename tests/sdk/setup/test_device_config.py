import pytest
from msgspec.structs import replace

from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.setup.device_config import DeviceConfig, read_config, render_config

PASSWORD = 'sesame "\\ \x7f\N{GRINNING FACE}'
CONFIG = DeviceConfig(
    name="cam-1",
    fleet="f",
    root_key="a" * 64,
    device_key="b" * 64,
    broker=Broker("mqtts://broker.example", "acme/ml", "cam-1", PASSWORD),
)
TEXT = render_config(CONFIG)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_it_reads_back_as_windows_saves_it(path, encoding, caplog):
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_config(path) == CONFIG
    assert (f"as {encoding}." in caplog.text) == ("8" not in encoding)


def test_a_code_page_is_never_guessed(path):
    path.write_bytes("# Küche\n".encode("cp1252") + TEXT.encode())
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_config(path)


def test_the_store_is_the_files_or_else_the_environments(path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", "/data/store")
    path.write_text(TEXT, "utf-8")
    assert read_config(path).store == "/data/store"
    path.write_text(render_config(replace(CONFIG, store="models")), "utf-8")
    assert read_config(path).store == str(path.parent / "models")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("call_timeout =", "call_timout =", "Did you mean 'call_timeout'"),
        ("= 120", '= "soon"', "call_timeout"),
        ("format = 1", "format = 2", "Upgrade"),
        ("format = 1", r'store = "a\u0000b"', "`store`.*not a path"),
        ("format = 1", r'store = "C:\new"', "single quotes"),
        ("format = 1", 'store = ""', "`store`.*not a path"),
        ("format = 1", 'store = "~nobody-here/store"', "no such home"),
        pytest.param("= 120", "= " + "[" * 5000, "nested", id="nesting"),
        ('b"', '"', "64 hexadecimal"),
        ("mqtts", "mqtt", "allow_plaintext"),
        ("mqtts://", "mqtts://me:sesame@", "may not hold"),
        ("acme/ml", "acme/#", "topic prefix"),
        ('password = "', "password = ", "line"),
        ("[broker]", '[broker]\nca = "ca.pem"', "ca.pem"),
        ("[broker]", '[broker]\ncertificate = "sesame\\nsesame"', "no BEGIN line"),
        ("username", 'http = "127.0.0.1:80"\nusername', r"above \[broker\]"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(path, old, new, words):
    path.write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=words) as raised:
        read_config(path)
    shown = f"{raised.value} {CONFIG} {CONFIG.broker}"
    assert "sesame" not in shown
    assert "bbbb" not in shown
