"""A device's puller against real HTTP servers that fail in the ways that real ones do."""

import base64
import datetime
import hashlib
import ipaddress
import os
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agent.errors import CancelledError, PostponedError
from agent.job import Job
from agent.transfer import blob_download, pace
from agent.transfer.puller import Puller
from sdk.bundle.blob import Blob
from sdk.bundle.signing import SigningKey
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES
from sdk.protocol.messages import BlobSource
from sdk.protocol.sealing import seal, unseal
from sdk.protocol.wire import Piece
from tests.blob_servers import WebStore

DATA = os.urandom(5 * PIECE_BYTES + 100)
BLOB = Blob.of_bytes(DATA)
PIECES = [DATA[start : start + PIECE_BYTES] for start in range(0, len(DATA), PIECE_BYTES)]
INDEX = b"".join(hashlib.sha256(piece).digest() for piece in PIECES)
KEY = SigningKey()


class InProcess:
    """Saves each test the start of a child."""

    def call(self, function, *arguments, **options):
        return blob_download.fetch(*arguments)


class Device:
    """With `host`, something answers on the broker too."""

    def __init__(self, path):
        self.path, self.job, self.host, self.wanted = path, Job(), False, []
        self.puller = Puller(self._answer, pytest.fail, KEY.reveal())
        self.child = InProcess

    def pull(self, url, index=INDEX, **source):
        store = self.puller.open_store(BlobSource(url, **source), self.child)
        self.puller.pull(self.job, "0" * 64, BLOB, index, self.path, store=store)
        assert self.path.read_bytes() == DATA

    def _answer(self, want):
        for number in range(want.first, want.first + want.count) if self.host else ():
            self.wanted.append(number)
            self.puller.deliver(Piece(BLOB.sha256, number, PIECES[number]))


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setattr(blob_download, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(pace, "_MIN_TIMEOUT", 0.2)
    return Device(tmp_path / "partial")


@pytest.fixture
def store():
    with WebStore() as started:
        started.files[BLOB.sha256] = DATA
        yield started


def test_a_piece_that_came_while_the_device_stalled_is_taken(device):
    device.host = True
    device.puller.pull(device.job, "0" * 64, BLOB, INDEX, device.path, stall_once())
    assert device.path.read_bytes() == DATA


def stall_once():
    pauses = [0.3]
    return lambda done: time.sleep(pauses.pop() if pauses else 0)


def cut(handler, data):
    handler.answer(200, data[: 2 * PIECE_BYTES + 9], {"Content-Length": len(data)})


def hang(handler, data):
    handler.server.store.closing.wait(30)


def redirect(url):
    return lambda handler, data: handler.answer(302, headers={"Location": url})


def test_a_cut_is_resumed_from_the_last_whole_piece(device, store):
    store.faults = [cut, lambda handler, data: handler.answer(503)]
    device.pull(store.url)
    assert store.headers("Range") == [None] + [f"bytes={2 * PIECE_BYTES}-"] * 2
    assert (device.job.bytes_received, device.job.detour) == (len(DATA), None)


@pytest.mark.parametrize("ranges", [True, False])
def test_what_is_sound_on_disk_is_kept(device, store, ranges):
    store.ranges = ranges
    device.path.write_bytes(DATA[: 3 * PIECE_BYTES] + bytes(PIECE_BYTES + 5))
    device.pull(store.url)
    assert device.job.bytes_received == len(DATA) - ranges * 3 * PIECE_BYTES


@pytest.mark.parametrize("index", [INDEX, None], ids=["indexed", "checked at the end"])
def test_wrong_bytes_send_the_device_to_the_broker_and_it_says_so(device, store, index):
    store.files[BLOB.sha256] = DATA[: 4 * PIECE_BYTES] + bytes(PIECE_BYTES + 100)
    device.host = True
    device.pull(store.url, index)
    assert device.wanted == list(range(4 if index else 0, 6))
    assert "does not match its hash" in device.job.detour


def test_with_no_source_left_the_reason_names_the_store(device, store):
    store.files.clear()
    with pytest.raises(PostponedError, match=r"models failed: it answered 404.* No host or hub"):
        device.pull(store.url)
    assert (len(store.requests), device.job.detour) == (1, None)


def test_a_server_that_hangs_is_given_up_and_a_cancelled_job_does_not_wait(
    device, store, monkeypatch
):
    def cancel_and_hang(handler, data):
        device.job.cancel()
        hang(handler, data)

    store.faults, device.host = [hang] * 3, True
    with monkeypatch.context() as patch:
        patch.setattr(blob_download, "_SECONDS_FOR_A_PIECE", 0.05)
        device.pull(store.url)
    assert "no piece came" in device.job.detour
    device.path.unlink()
    store.faults, device.child = [cancel_and_hang], device.job.spawn
    with pytest.raises(CancelledError):
        device.pull(store.url)


def test_the_key_does_not_follow_a_redirect_to_another_server(device, store):
    with WebStore() as front:
        front.faults = [redirect(f"{store.url}/{BLOB.sha256}")]
        device.pull(front.url, sealed_key=seal(b"cam:s3cret", KEY.public))
    assert front.headers("Authorization") == [f"Basic {base64.b64encode(b'cam:s3cret').decode()}"]
    assert store.headers("Authorization") == [None]


def test_redirects_end_and_stay_on_the_web(device, store):
    device.host = True
    for target, reason in (("again?token=s3cret", "without end"), (device.path.as_uri(), "HTTPS")):
        store.faults = [redirect(target)] * 20
        device.pull(store.url)
        assert reason in device.job.detour
        assert "s3cret" not in device.job.detour
        device.path.unlink()


def test_a_sealed_key_opens_only_for_its_device(device, store):
    sealed = seal(b"cam:s3cret", KEY.public)
    assert b"s3cret" not in sealed
    assert unseal(sealed, KEY.reveal()) == b"cam:s3cret"
    with pytest.raises(TrustError):
        unseal(sealed[:-1], KEY.reveal())
    device.host = True
    device.pull(store.url, sealed_key=seal(b"cam:s3cret", SigningKey().public))
    assert "encrypted to another key" in device.job.detour
    assert not store.requests


def certificate(folder, first_year, last_year, address="127.0.0.1"):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=store")
    dates = [datetime.datetime(year, 1, 1) for year in (first_year, last_year)]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    made = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (folder / "store.pem").write_bytes(made.public_bytes(pem) + secret)
    return folder / "store.pem"


@pytest.mark.parametrize(
    ("years", "address", "trusted", "refusal"),
    [
        ((2200, 2201), "127.0.0.1", True, None),  # As every certificate looks in 1970.
        ((2200, 2201), "127.0.0.1", False, "signed"),
        ((2200, 2201), "127.0.0.2", True, "mismatch"),
        ((2000, 2001), "127.0.0.1", True, "expired"),
    ],
)
def test_a_slow_clock_excuses_only_a_certificates_date(
    device, tmp_path, monkeypatch, years, address, trusted, refusal
):
    path, device.host = certificate(tmp_path, *years, address), True
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
    with WebStore(path) as store:
        store.files[BLOB.sha256] = DATA
        device.pull(store.url)
    assert refusal in device.job.detour if refusal else device.job.detour is None
