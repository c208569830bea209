"""`edge init` tries the broker, and its advice follows from why the connection ended."""

import pytest

from host_tools.enrolment.fleet_setup import init
from host_tools.hub.broker.certificates import Authority
from sdk.bundle.signing import SigningKey
from sdk.errors import LinkError
from sdk.protocol.broker import Broker, private_key_pem
from tests.processes import Mosquitto


def test_an_unknown_authority_and_a_missing_tls_each_get_their_own_advice(tmp_path):
    key, certificate, key_file = SigningKey(), tmp_path / "server.pem", tmp_path / "server.key"
    certificate.write_text(Authority(SigningKey(), "other").server_certificate(key.public, 0))
    key_file.write_text(private_key_pem(key))
    with Mosquitto(tmp_path, f"certfile {certificate}", f"keyfile {key_file}") as server:
        with pytest.raises(LinkError, match="Name its authority with --ca"):
            init(Broker(f"mqtts://127.0.0.1:{server.port}"))
        with pytest.raises(LinkError, match="Check whether that port speaks TLS"):
            init(server.broker)
