import pytest

from host_tools.enrolment.keys import add_key
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import KeySecret, parse_secret
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.protocol.broker import Broker


@pytest.fixture
def secret(edge_home, tmp_path, monkeypatch):
    """A fleet's secret, and an empty home."""
    fleet = Fleet.open()
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "empty"))
    return KeySecret(
        fleet=fleet.id,
        root=fleet.settings.root,
        keys=fleet.trust.chain,
        private_key=SigningKey().reveal(),
        broker=Broker("mqtt://127.0.0.1:1", username="ci", password="sesame"),
    )


def test_a_secret_survives_being_wrapped_and_is_not_saved(secret, tmp_path, monkeypatch):
    text = secret.reveal()
    assert parse_secret(f" {text[:70]}\r\n{text[70:]}\n", "it") == secret
    monkeypatch.setenv("EDGE_KEY", text)
    assert Fleet.open().settings.broker.password == "sesame"
    assert "sesame" not in (tmp_path / "empty/fleet.json").read_text() + repr(Fleet.open())
    monkeypatch.delenv("EDGE_KEY")
    with pytest.raises(InputError, match="has no key for its fleet"):
        Fleet.open()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[5:], "holds no edgeship key"),
        (lambda text: text[:-9], "cut short"),
        (lambda text: text[:40] + text[44:], "damaged"),
        (lambda text: text + "é", "damaged"),
    ],
)
def test_a_bad_secret_founds_no_fleet_and_is_not_quoted(
    secret, tmp_path, monkeypatch, spoil, words
):
    monkeypatch.setenv("EDGE_KEY", spoil(secret.reveal()))
    with pytest.raises(InputError, match=words) as refusal:
        Fleet.open()
    assert secret.reveal()[50:70] not in str(refusal.value)
    assert not (tmp_path / "empty").exists()


def test_a_secret_does_not_mix_with_another_fleet(secret, monkeypatch):
    Fleet.open()
    monkeypatch.setenv("EDGE_KEY", secret.reveal())
    with pytest.raises(InputError, match="Set EDGE_HOME to another folder"):
        Fleet.open()


def test_a_key_needs_a_broker_a_new_name_and_a_new_file(tmp_path):
    (tmp_path / "taken").touch()
    for name, file, words in [
        ("ci", "new", "none is set"),
        ("owner", "new", "already"),
        ("a b", "new", "cannot name"),
        ("ci", "taken", "exists"),
        ("ci", "no/new", "no folder"),
    ]:
        with pytest.raises(InputError, match=words):
            add_key(name, tmp_path / file)
    assert Fleet.open().trust.number == 1
