"""A blob store's URL and keys. Nothing here opens a connection."""

import os
import socket
from datetime import datetime
from urllib.parse import urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from host_tools.artifacts.blob_writers import open_writer
from host_tools.fleet.blob_settings import READ_KEY, WRITE_KEY, blob_settings
from sdk.errors import InputError
from sdk.transfer.blob_client import s3_signature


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


def test_a_device_signs_as_the_aws_library_does():
    request = AWSRequest("GET", "https://bucket.s3.eu-west-1.amazonaws.com/models/abc")
    S3SigV4Auth(Credentials("name", "se/cr:et"), "s3", "eu-west-1").add_auth(request)
    moment = datetime.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%S%z").timestamp()
    ours = s3_signature("GET", urlsplit(request.url), "eu-west-1", "name:se/cr:et", moment)
    assert ours["Authorization"] == request.headers["Authorization"]
