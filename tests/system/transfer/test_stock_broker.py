"""TLS, passwords, client certificates and prefixes, through Mosquitto."""

import datetime
import ipaddress
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

import host_tools
from host_tools.enrolment.adding import add_device
from host_tools.enrolment.fleet_setup import init
from sdk.errors import InputError, LinkError
from sdk.protocol.broker import Broker
from sdk.setup.device_config import read_config
from tests.processes import Agent, Mosquitto, eventually
from tests.system.rig import scaler_bundle
from tests.tools import edge, program

PASSWORD = "open sesame"


def certify(name, signer=None, starts_in_days=-1):
    """Write NAME.pem and NAME.key. Without a signer it is an authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, issuer_key = signer or (subject, key)
    start = datetime.datetime.now(datetime.UTC) + datetime.timedelta(starts_in_days)
    dates = (start, start + datetime.timedelta(30))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1 + len(name), *dates)
    usage = x509.KeyUsage(True, False, False, False, False, not signer, not signer, False, False)
    for extension, critical in (
        (x509.BasicConstraints(not signer, None), True),
        (usage, True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False),
        (x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False),
    ):
        builder = builder.add_extension(extension, critical)
    pem = serialization.Encoding.PEM
    Path(f"{name}.pem").write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(pem))
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    Path(f"{name}.key").write_bytes(key.private_bytes(pem, *plain))
    return subject, key


@pytest.fixture(autouse=True)
def authority(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return certify("ca")


def tls_broker(authority, *settings, **dates):
    certify("server", authority, **dates)
    here = Path.cwd()
    files = (f"cafile {here}/ca.pem", f"certfile {here}/server.pem", f"keyfile {here}/server.key")
    mosquitto = Mosquitto(here, *files, *settings)
    mosquitto.url = f"mqtts://127.0.0.1:{mosquitto.port}"
    return mosquitto


def agent_from(path):
    return Agent(replace(read_config(Path(path)), store=str(Path("store").absolute())), Path.cwd())


def test_a_password_and_a_prefix_and_no_secret_is_shown(authority, tmp_path):
    Path("users").write_text(f"fleet:{PASSWORD}\n")
    subprocess.run([program("mosquitto_passwd"), "-U", "users"], check=True)
    Path("rules").write_text(
        "user fleet\ntopic readwrite acme/ml/#\ntopic read $SYS/broker/version\n"
    )
    with tls_broker(
        authority, f"password_file {tmp_path}/users", f"acl_file {tmp_path}/rules"
    ) as m:
        options = (
            "--broker",
            m.url,
            "--ca",
            "ca.pem",
            "--username",
            "fleet",
            "--prefix",
            "acme/ml",
        )
        runs = [edge("init", *options, "--password-file", "-", input="wrong\n", status=1)]
        assert "Check the credentials" in runs[0].stderr
        assert init().broker is None
        runs.append(
            edge("init", *options, "--password-file", "-", "--json", input=f"{PASSWORD}\r\n")
        )
        runs.append(edge("device", "add", "cam-1", "-o", "enrol.toml", "--share-login", "--json"))
        Path("ca.pem").unlink()  # The one file is enough.
        with agent_from("enrol.toml") as agent:
            agent.wait_until_connected()
            bundle = scaler_bundle(tmp_path, 2, target="rpi")
            assert host_tools.deploy(bundle, devices=["cam-1"]).devices[0].state == "active"
            runs += [edge("status", "--json"), edge("logs", "cam-1"), edge("device", "list")]
    shown = "".join(run.stdout + run.stderr for run in runs) + agent.log
    assert "is connected to mqtts://" in shown
    assert "sesame" not in shown
    assert agent.config.device_key not in shown


def test_client_certificates(authority):
    certify("client", authority)
    with tls_broker(authority, "require_certificate true") as mosquitto:
        with pytest.raises(LinkError, match="--certificate"):
            init(Broker(mosquitto.url, ca="ca.pem"))
        mine = Broker(mosquitto.url, ca="ca.pem", certificate="client.pem")
        with pytest.raises(InputError, match="must match"):
            init(replace(mine, private_key="server.key"))
        init(replace(mine, private_key="client.key"))
        add_device("cam-1", output="enrol.toml", share_login=True)
        with agent_from("enrol.toml") as agent:
            agent.wait_until_connected()
            assert eventually(lambda: host_tools.status().devices[0].online)


def test_a_broker_that_is_not_the_one_named_is_refused(authority):
    certify("other")
    with tls_broker(authority) as mosquitto:
        for broker in (
            Broker(mosquitto.url),
            Broker(mosquitto.url, ca="other.pem"),
            Broker(mosquitto.url.replace("127.0.0.1", "localhost"), ca="ca.pem"),
        ):
            with pytest.raises(LinkError, match=r"CERTIFICATE_VERIFY_FAILED.*--ca"):
                init(broker)


def test_a_device_whose_clock_is_before_the_certificate_still_checks_its_signer(authority):
    certify("other")
    with tls_broker(authority, starts_in_days=400) as mosquitto:
        with pytest.raises(LinkError, match="not yet valid"):  # A host's clock is believed.
            init(Broker(mosquitto.url, ca="ca.pem"))
        for ca, outcome in (("other", "VERIFY_FAILED"), ("ca", "is connected to")):
            init(Broker(mosquitto.url, ca=f"{ca}.pem"), check=False)
            add_device("cam-1", output="enrol.toml")
            with agent_from("enrol.toml") as agent:
                eventually(lambda: outcome in agent.log)  # noqa: B023
            assert ("is connected to" in agent.log) == (ca == "ca")
    assert "The clock is behind" in agent.log


def test_plaintext_off_loopback_needs_its_flag_and_the_broker_can_be_unset():
    options = ("init", "--broker", "mqtt://broker.example", "--no-check")
    assert "--allow-plaintext" in edge(*options, status=2).stderr
    assert "mqtt://broker.example" in edge(*options, "--allow-plaintext").stdout
    add_device("cam-1", output="enrol.toml")
    assert init().broker == "mqtt://broker.example"
    back = init(embedded=True)
    assert back.broker is None
    assert "cam-1" in back.notes[0]
