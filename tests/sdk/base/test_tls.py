"""Which certificates a client accepts, at a broker and at a blob store."""

import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from sdk.mqtt.events import Connected
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol.broker import Broker
from sdk.transfer.blob_client import BlobClient, BlobStoreError
from tests.blob_servers import WebStore
from tests.processes import Mosquitto
from tests.tools import program


def certify(name, signer=None):
    """Make NAME.pem with no key usage, as most guides to Mosquitto do."""
    command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    command += f" -keyout {name}.key -out {name}.pem -addext subjectAltName=IP:127.0.0.1"
    command += f" -CA {signer}.pem -CAkey {signer}.key" if signer else ""
    subprocess.run([program("openssl"), *command.split()], check=True, capture_output=True)


@pytest.fixture(params=[0, ssl.VERIFY_X509_STRICT], ids=["own defaults", "strict defaults"])
def server(request, tmp_path, monkeypatch):
    """Return a file with a server's key and chain, which leads through `middle` to `root`."""
    create = ssl.create_default_context

    def with_flags(**options):
        context = create(**options)
        context.verify_flags |= request.param
        return context

    monkeypatch.setattr(ssl, "create_default_context", with_flags)
    monkeypatch.chdir(tmp_path)
    for names in (["root"], ["other"], ["middle", "root"], ["server", "middle"]):
        certify(*names)
    parts = (Path(name).read_text() for name in ("server.key", "server.pem", "middle.pem"))
    Path("chain.pem").write_text("".join(parts))
    return tmp_path / "chain.pem"


def test_a_broker_is_trusted_through_any_authority_of_its_chain(server, tmp_path):
    with Mosquitto(tmp_path, f"certfile {server}", f"keyfile {server}") as mosquitto:
        for authority in ("root", "middle", "other"):
            broker = Broker(f"mqtts://127.0.0.1:{mosquitto.port}", ca=f"{authority}.pem")
            with closing(Link(broker, "a", ["t"], mailbox := Mailbox())):
                event = mailbox.get(60)
            if authority == "other":
                assert "CERTIFICATE_VERIFY_FAILED" in event.reason
            else:
                assert isinstance(event, Connected), event


def test_a_blob_store_is_trusted_through_the_systems_authorities(server, monkeypatch):
    with WebStore(server) as store:
        store.files["blob"] = b"abc"
        with pytest.raises(BlobStoreError, match="CERTIFICATE_VERIFY_FAILED"):
            BlobClient(store.url).size("blob")
        monkeypatch.setenv("SSL_CERT_FILE", "root.pem")
        assert BlobClient(store.url).size("blob") == 3
