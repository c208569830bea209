"""`hub init`, the file that it writes, and the certificates in that."""

import contextlib
import socket
import ssl
import threading
from datetime import UTC, datetime

import pytest
from cryptography import x509
from msgspec.structs import replace

from host_tools.enrolment.keys import add_key
from host_tools.fleet.home import Fleet
from host_tools.fleet.logins import Credentials
from host_tools.hub.broker.authority import (
    issue_certificate,
    login_for,
    open_authority,
    revocation_list,
    revoke_certificate,
)
from host_tools.hub.broker.certificates import Authority, login_name, read_revocations
from host_tools.hub.config import read_hub_config
from host_tools.hub.service import run_hub
from host_tools.hub.setup import init_hub
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError, InputError, TrustError
from sdk.limits import MAX_MESSAGE_BYTES, MAX_REVOKED_LOGINS
from sdk.protocol.broker import Broker, private_key_pem
from sdk.protocol.trust import Trust
from tests.tools import program


@pytest.fixture
def path(tmp_path):
    return init_hub(tmp_path / "hub.toml", address="127.0.0.1:1").config


def test_the_config_holds_none_of_the_owners_keys(path, edge_home):
    keys = [SigningKey(each.read_text().strip()) for each in (edge_home / "keys").iterdir()]
    assert len(keys) == 4
    for key in keys:
        assert key.reveal() not in path.read_text()
        assert private_key_pem(key).splitlines()[1] not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0


def test_a_new_address_changes_no_login(path):
    fleet, key = Fleet.open(), SigningKey()
    before = login_for(fleet, "device", key)
    init_hub(path, address="[::1]:2", listen="[::1]:3")
    assert login_for(Fleet.open(), "device", key) == replace(before, url="mqtts://[::1]:2")
    assert read_hub_config(path).own_broker().url == "mqtts://[::1]:3"


def test_certificates_hold_from_1970_for_ever(path):
    config = read_hub_config(path)
    for pem in (config.broker.ca, config.broker.certificate, config.mosquitto.certificate):
        certificate = x509.load_pem_x509_certificate(pem.encode())
        assert certificate.not_valid_before_utc == datetime(1970, 1, 1, tzinfo=UTC)
        assert certificate.not_valid_after_utc.year == 9999


def shake_hands(broker, certificate, private_key, folder):
    (folder / "server.pem").write_text(certificate + private_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    near, far = socket.socketpair()
    server = context.wrap_socket(far, server_side=True, do_handshake_on_connect=False)

    def answer():
        with server, contextlib.suppress(OSError):
            server.do_handshake()

    thread = threading.Thread(target=answer)
    thread.start()
    client = broker.tls_context()
    client.verify_flags |= ssl.VERIFY_X509_STRICT  # As Python 3.13 does.
    try:
        client.wrap_socket(near, server_hostname=broker.host).close()
    finally:
        thread.join()


def test_only_the_brokers_certificate_passes_for_the_broker(path, tmp_path):
    own, device = read_hub_config(path).mosquitto, login_for(Fleet.open(), "device", SigningKey())
    shake_hands(device, own.certificate, own.private_key, tmp_path)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(device, device.certificate, device.private_key, tmp_path)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        other = replace(device, server_name="another.edgeship.invalid")
        shake_hands(other, own.certificate, own.private_key, tmp_path)


def test_a_revoked_config_passes_only_with_those_who_have_not_heard(path, tmp_path):
    key, logins, servers = SigningKey(), [], []
    for options in ({}, {"revoke_old": True}, {"revoke_old": True}, {}):
        servers.append(read_hub_config(init_hub(path, **options).config).mosquitto)
        logins.append(login_for(Fleet.open(), "device", key))
    add_key("ci", tmp_path / "ci.key")  # A later list keeps the generation.
    asleep, pinned = logins[0], Trust.pinned(Fleet.open().id, Fleet.open().settings.root)
    informed = pinned.updated(Fleet.open().trust.chain, pytest.fail).narrowed(asleep)
    assert informed == logins[2] == logins[3] == pinned.narrowed(logins[2])
    for own in servers:
        shake_hands(asleep, own.certificate, own.private_key, tmp_path)
    for own in servers[2:]:
        shake_hands(informed, own.certificate, own.private_key, tmp_path)
    for own in servers[:2]:
        with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
            shake_hands(informed, own.certificate, own.private_key, tmp_path)


def test_the_revocation_list_is_the_authoritys_and_fits_a_message(path):
    fleet, key = Fleet.open(), SigningKey()
    certificate = x509.load_pem_x509_certificate(
        issue_certificate(fleet, "device", key.public).encode()
    )
    revoke_certificate(fleet, "device", key.public)
    number, _, serials = read_revocations(revocation_list(fleet), fleet.settings.broker.ca)
    assert serials == {certificate.serial_number}
    issue_certificate(fleet, "device", key.public)  # It is enrolled again, with its old key.
    later, _, serials = read_revocations(revocation_list(fleet), fleet.settings.broker.ca)
    assert later > number and not serials

    forged = Authority(SigningKey(), fleet.id).revocation_list(later + 1, [])
    for data in (forged, b"junk"):
        with pytest.raises(TrustError):
            read_revocations(data, fleet.settings.broker.ca)
    logins = [login_name("device", str(each)) for each in range(MAX_REVOKED_LOGINS)]
    assert len(open_authority(fleet).revocation_list(later, logins)) <= MAX_MESSAGE_BYTES


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "has no broker"),
        ({"address": "127.0.0.1", "revoke_old": True}, "runs the fleet's broker"),
        ({"address": "127.0.0.1", "credentials": Credentials("hub")}, "Give none"),
        ({"address": "mqtts://127.0.0.1"}, "takes HOST"),
        ({"address": "127.0.0.1:70000"}, "takes HOST"),
        ({"address": "127.0.0.1\nuser root"}, "takes HOST"),
        ({"address": "127.0.0.1", "listen": "localhost"}, "not an IP address"),
        ({"address": "127.0.0.1", "max_disk": "20"}, "20 bytes holds nothing"),
    ],
)
def test_bad_options_change_nothing(tmp_path, options, said):
    with pytest.raises(InputError, match=said):
        init_hub(tmp_path / "hub.toml", **options)
    assert Fleet.open().settings.broker is None and not list(tmp_path.iterdir())


def test_a_hub_on_a_stock_broker_gets_its_settings_whatever_their_text(tmp_path):
    broker = Broker("mqtt://127.0.0.1:1", username='"\n[mosquitto]', password="\\é\x7f")
    Fleet.open().set_broker(broker)
    setup = init_hub(tmp_path / "hub.toml")
    config = read_hub_config(setup.config)
    assert (config.broker, config.mosquitto) == (broker, None)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("format = 1", "format = 2", "Upgrade edgeship"),
        ("max_disk", "max_dsik", "max_disk"),
        ("stewards = [", 'stewards = ["x\\ntopic readwrite #", ', "cannot name a login"),
    ],
)
def test_a_wrong_config_is_named(path, old, new, said):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=said):
        run_hub(path)


def test_the_hub_leaves_a_folder_that_is_not_its_own_alone(path, edge_home):
    with pytest.raises(InputError, match="not a hub's"):
        run_hub(path, data=edge_home)


def test_a_port_that_is_taken_is_an_error_in_mosquittos_words(tmp_path):
    program("mosquitto")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        setup = init_hub(tmp_path / "hub.toml", address=f"127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(EdgeError, match=r"did not start: .*already in use"):
            run_hub(setup.config)
