"""A blob store's URL and keys. Only the test of the region opens a connection."""

import os
import socket
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from host_tools.artifacts.blob_store import download
from host_tools.artifacts.blob_writers import open_writer
from host_tools.enrolment.fleet_setup import init
from host_tools.fleet.blob_settings import READ_KEY, WRITE_KEY, blob_settings
from sdk.bundle.blob import Blob
from sdk.errors import InputError, LinkError
from sdk.transfer.blob_client import s3_signature
from tests.blob_servers import WebStore


@pytest.mark.parametrize(
    ("url", "read_url", "region"),
    [
        ("s3://abc/m/?region=eu-west-1", "https://abc.s3.eu-west-1.amazonaws.com/m", "eu-west-1"),
        ("s3://a.bc", "https://s3.us-east-1.amazonaws.com/a.bc", "us-east-1"),
        ("s3://abc/m?endpoint=https://s3.test:90/", "https://s3.test:90/abc/m", "us-east-1"),
        ("s3://abc/m?read=https://cache.test/m/", "https://cache.test/m", None),
        ("https://files.test/m/", "https://files.test/m", None),
    ],
)
def test_where_devices_read(url, read_url, region):
    settings = blob_settings(url)
    assert (settings.read_url, settings.read_region) == (read_url, region)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://me:s3cret@files.test", "may not hold a key"),
        ("https://files.test?token=s3cret", "no option 'token'"),
        ("s3://abc?regoin=x", "Did you mean 'region'"),
        ("s3://abc?endpoint=http://s3.test", "unencrypted"),
        ("s3://abc/a/../b", "path may hold only"),
        ("s3://", "malformed"),
        ("https://files.test:x", "malformed"),
        ("/var/www", "malformed"),
    ],
)
def test_bad_urls_are_refused_without_repeating_a_secret(url, message):
    with pytest.raises(InputError, match=message) as refusal:
        blob_settings(url)
    assert "s3cret" not in str(refusal.value)


def test_devices_never_get_the_key_that_writes(monkeypatch):
    monkeypatch.setenv(READ_KEY, "name:s3cret")
    assert "s3cret" not in repr(blob_settings("s3://abc"))
    monkeypatch.setenv(WRITE_KEY, "name:s3cret")
    with pytest.raises(InputError, match="every device could write"):
        blob_settings("s3://abc")


def test_missing_credentials_are_not_sought_on_the_network(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *to, **_: pytest.fail(f"looked up {to}"))
    with pytest.raises(InputError, match=f"Set {WRITE_KEY}"):
        open_writer(blob_settings("s3://abc?endpoint=http://127.0.0.1:9"))


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize(
    "url",
    [
        "https://bucket.s3.eu-west-1.amazonaws.com/models/abc",
        "https://S3.Test:443/bucket/abc",
        "http://s3.test:80/bucket/abc",
        "https://s3.test:80/bucket/abc",
        "https://s3.test:8443/bucket/a~b_c.d/-/abc",
        "http://[::1]:9000/bucket/abc",
        "https://s3.test/bucket/a%20b%2Bc//./%C3%A9",
    ],
)
def test_a_device_signs_as_the_aws_library_does(method, url):
    request, secret = AWSRequest(method, url), "s e/c+r:e=t"
    S3SigV4Auth(Credentials("name", secret), "s3", "eu-west-1").add_auth(request)
    moment = datetime.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%S%z").timestamp()
    ours = s3_signature(method, urlsplit(url), "eu-west-1", f"name:{secret}", moment)
    assert ours["Authorization"] == request.headers["Authorization"]


def test_a_device_reads_from_the_address_that_the_aws_library_uses():
    session = boto3.Session("name", "secret")
    for region in ("eu-west-1", "cn-north-1", "us-gov-west-1", "eusc-de-east-1"):
        endpoint = session.client("s3", region).meta.endpoint_url
        assert blob_settings(f"s3://a.bc?region={region}").read_url == f"{endpoint}/a.bc"


def test_a_key_that_needs_a_session_token_is_refused(monkeypatch):
    monkeypatch.setenv(READ_KEY, "ASIAEXAMPLE:s3cret")
    with pytest.raises(InputError, match="temporary AWS key"):
        blob_settings("s3://abc")


@pytest.mark.parametrize(
    ("status", "option"),
    [(301, ""), pytest.param(400, "region=us-west-2&", marks=pytest.mark.full)],
)
def test_init_saves_the_region_that_the_bucket_is_in(monkeypatch, status, option):
    def answer_as_s3(handler, data):
        if "/eu-west-1/s3/" in handler.headers["Authorization"]:
            handler.answer(200, data)
        else:
            handler.answer(status, headers={"x-amz-bucket-region": "eu-west-1"})

    monkeypatch.setenv(READ_KEY, "reader:s3cret")
    monkeypatch.setenv(WRITE_KEY, "writer:s3cret")
    with WebStore() as store:
        store.faults = [answer_as_s3] * 3
        url = f"s3://abc?{option}endpoint={store.url}"
        summary = init(blobs=url)
        with pytest.raises(LinkError, match="the bucket is in the region eu-west-1"):
            download(blob_settings(url), Blob.of_bytes(b""), Path(os.devnull))
    assert summary.blobs == f"s3://abc?endpoint={store.url}&region=eu-west-1"
    assert "another region" in summary.notes[0]
