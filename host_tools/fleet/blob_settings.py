"""Where a fleet's blobs are kept, and the keys to them."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.network import is_loopback
from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.transfer.blob_client import REGION

READ_KEY, WRITE_KEY = "EDGE_BLOBS_READ_KEY", "EDGE_BLOBS_WRITE_KEY"
_URL_ADVICE = "Write s3://BUCKET/PREFIX?region=REGION, or https://HOST/PATH."
# Only what needs no escaping, so that every server signs and finds the same path.
_PATH = re.compile(r"(/(?!\.+(/|$))[\w.~-]+)*/?", re.ASCII)
_KEY = re.compile(r"[!-9;-~]{1,128}:[ -~]{1,512}")
_LONGEST_URL = 500
# By the first word of a region's name. All other public regions are under amazonaws.com.
_AWS_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}
# AWS starts the id of a temporary key with this.
_TEMPORARY_KEY = "ASIA"


class Bucket(NamedTuple):
    name: str
    # Empty, or ends in a slash.
    prefix: str
    region: str
    # None for AWS itself.
    endpoint: str | None

    @property
    def url(self) -> str:
        domain = _AWS_DOMAINS.get(self.region.partition("-")[0], "amazonaws.com")
        aws = f"s3.{self.region}.{domain}"
        # A dot in the name would not match AWS's certificate.
        if self.endpoint is None and "." not in self.name:
            return f"https://{self.name}.{aws}/{self.prefix}".rstrip("/")
        endpoint = (self.endpoint or f"https://{aws}").rstrip("/")
        return f"{endpoint}/{self.name}/{self.prefix}".rstrip("/")


class BlobSettings(Struct, frozen=True, omit_defaults=True):
    url: str
    # Each key is "NAME:SECRET". Every device gets the read key, and only hosts have the write key.
    read_key: str | None = None
    write_key: str | None = None

    def __repr__(self) -> str:
        return f"BlobSettings({self.url!r})"

    @property
    def bucket(self) -> Bucket | None:
        parts = urlsplit(self.url)
        if parts.scheme != "s3":
            return None
        prefix = f"{parts.path.strip('/')}/".lstrip("/")
        region = self._options.get("region", "us-east-1")
        return Bucket(parts.netloc, prefix, region, self._options.get("endpoint"))

    @property
    def write_url(self) -> str:
        return self.bucket.url if self.bucket else self.url.partition("?")[0].rstrip("/")

    @property
    def read_url(self) -> str:
        return self._options.get("read", self.write_url).rstrip("/")

    @property
    def read_region(self) -> str | None:
        """The region if devices read from S3 itself, or None if they read from elsewhere."""
        return self.bucket.region if self.bucket and "read" not in self._options else None

    def in_region(self, region: str) -> "BlobSettings":
        address, _, query = self.url.partition("?")
        others = [each for each in query.split("&") if each and not each.startswith("region=")]
        return replace(self, url=f"{address}?{'&'.join([*others, f'region={region}'])}")

    @property
    def _options(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.url).query, keep_blank_values=True))


def blob_settings(url: str, allow_plaintext: bool = False) -> BlobSettings:
    """Return checked settings for `url`, with the keys from the environment."""
    settings = BlobSettings(url, key_from(READ_KEY), key_from(WRITE_KEY))
    try:
        _check_url(settings)
        for address in (settings.write_url, settings.read_url):
            _check_address(address, allow_plaintext)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"The blob store's URL is malformed. {_URL_ADVICE}") from None
    names = [key.partition(":")[0] for key in (settings.read_key, settings.write_key) if key]
    if len(names) > len(set(names)):
        raise InputError(
            f"{READ_KEY} is the same as {WRITE_KEY}, so every device could write. Make a key "
            "that can only read."
        )
    is_aws = settings.bucket is not None and settings.bucket.endpoint is None
    if is_aws and any(name.startswith(_TEMPORARY_KEY) for name in names):
        raise InputError(
            f"{READ_KEY} or {WRITE_KEY} holds a temporary AWS key, which needs a session token "
            "and expires. Use an IAM user's key. To upload with temporary credentials, unset "
            f"{WRITE_KEY} and use the AWS_* variables."
        )
    return settings


def key_from(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if key and not _KEY.fullmatch(key):
        raise InputError(
            f"{variable} is not a key. Write ACCESS_KEY_ID:SECRET for S3, or USER:PASSWORD."
        )
    return key or None


def _check_url(settings: BlobSettings) -> None:
    """Check the URL. No error quotes it, because it may hold a secret by mistake."""
    if "@" in settings.url:
        raise InputError(
            f"The blob store's URL may not hold a key. Set {READ_KEY} and {WRITE_KEY} instead."
        )
    parts, bucket = urlsplit(settings.url), settings.bucket
    if len(settings.url) > _LONGEST_URL or not re.fullmatch(r"[!\"$-~]+", settings.url):
        raise ValueError
    known = ("region", "endpoint", "read") if bucket else ("read",)
    for option, value in settings._options.items():
        if option not in known:
            raise InputError(
                f"The blob store's URL has no option {option[:20]!r}. {suggest(option, known)}"
            )
        if not value:
            raise InputError(f"The blob store's option {option!r} is empty. Give it, or drop it.")
    if bucket and not (
        re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,62}", parts.netloc) and REGION.fullmatch(bucket.region)
    ):
        raise ValueError


def _check_address(url: str, allow_plaintext: bool) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    if parts.query or parts.fragment or "@" in url or not _PATH.fullmatch(parts.path):
        raise InputError(
            "The blob store's path may hold only letters, digits and the signs . _ - ~ and /."
        )
    if parts.scheme == "http" and not (allow_plaintext or is_loopback(parts.hostname)):
        raise InputError(
            f"{url} would send models and keys unencrypted. Use https://, or say so with "
            "--allow-plaintext."
        )
