"""A device's client for a blob store. It uses the standard library, and trusts no clock."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import ssl
import time
import urllib.request
from contextlib import closing, contextmanager
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any, BinaryIO, Iterator
from urllib.error import HTTPError, URLError
from urllib.parse import SplitResult, urljoin, urlsplit

from sdk.base.network import NO_CHECK_TIME, NOT_YET_VALID, client_context
from sdk.base.text import one_line
from sdk.errors import LinkError

REGION = re.compile(r"[a-z0-9-]{1,40}")
_SILENT_SECONDS = 30
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
# S3 refuses a signature whose time is 15 minutes off.
_TOLERATED_SKEW_SECONDS = 60
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_NO_BODY = hashlib.sha256().hexdigest()
# A cache may still have a blob that a prune has deleted, or an index that has changed.
_FRESH = {"Cache-Control": "no-cache"}


class BlobStoreError(LinkError):
    """A request failed. The text never holds a key, a redirect's address or a server's words."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether asking again at once would get the same answer."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)


class WrongRegionError(BlobStoreError):
    """S3 says that the bucket is in `region`, and the request named another."""

    def __init__(self, region: str) -> None:
        super().__init__(f"the bucket is in the region {region}", HTTPStatus.BAD_REQUEST)
        self.region = region


class BlobClient:
    """`key` is "NAME:SECRET". With a `region` it signs as S3 wants; else it is sent as Basic."""

    def __init__(self, url: str, region: str | None = None, key: str | None = None) -> None:
        self._url = url.rstrip("/")
        self._region = region
        self._key = key
        self._skew = 0.0
        self._tls: ssl.SSLContext | None = None

    @contextmanager
    def get(self, name: str, start: int = 0) -> Iterator[tuple[HTTPResponse, int]]:
        """A blob's bytes, and where they begin: at `start`, or before if the server lacks Range."""
        headers = {"Range": f"bytes={start}-"} if start else {}
        with _explained(), closing(self._request("GET", name, headers)) as response:
            begins = 0
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                begins = int(response.headers.get("Content-Range", "")[6:].partition("-")[0])
            if not 0 <= begins <= start:
                raise BlobStoreError("it sent another range than the one asked for")
            yield response, begins

    def size(self, name: str) -> int | None:
        """Return the blob's size, or None if the store lacks it or does not tell."""
        with _unless_missing(), _explained(), closing(self._request("HEAD", name, _FRESH)) as found:
            length = found.headers.get("Content-Length")
            return None if length is None else int(length)
        return None

    def put(self, name: str, body: BinaryIO, size: int) -> None:
        """Upload a blob to a plain HTTP server. S3 would need a signature of the body."""
        headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
        with _explained():
            self._open("PUT", f"{self._url}/{name}", headers, body).close()

    def read_afresh(self, name: str, most: int) -> bytes | None:
        """Return up to `most` bytes of a file that changes, or None if the store lacks it."""
        with _unless_missing(), _explained(), closing(self._request("GET", name, _FRESH)) as found:
            return found.read(most)
        return None

    def delete(self, name: str) -> None:
        with _unless_missing(), _explained():
            self._open("DELETE", f"{self._url}/{name}", {}).close()

    def _request(self, method: str, name: str, headers: dict[str, str]) -> HTTPResponse:
        url = f"{self._url}/{name}"
        # The two extra tries are for correcting a wrong clock.
        for _ in range(_MOST_REDIRECTS + 2):
            try:
                return self._open(method, url, headers)
            except HTTPError as error:
                error.close()
                self._check_region(error)
                if error.code in _REDIRECTS and "Location" in error.headers:
                    url = _redirected(url, error.headers["Location"])
                elif not self._learn_time(error):
                    raise
            except URLError as error:
                if not self._ignore_dates(error.reason):
                    raise
        raise BlobStoreError("it redirects without end", HTTPStatus.FOUND)

    def _open(
        self, method: str, url: str, headers: dict[str, str], body: BinaryIO | None = None
    ) -> HTTPResponse:
        parts = urlsplit(url)
        opener = urllib.request.OpenerDirector()
        handlers: list[Any] = [
            urllib.request.HTTPHandler(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.ProxyHandler(),
            urllib.request.UnknownHandler(),
        ]
        if parts.scheme == "https":
            self._tls = self._tls or client_context()
            handlers.append(urllib.request.HTTPSHandler(context=self._tls))
        for handler in handlers:
            opener.add_handler(handler)
        headers = {"User-Agent": "edgeship", **headers, **self._credentials(method, parts)}
        request = urllib.request.Request(url, body, headers, method=method)
        response: HTTPResponse = opener.open(request, timeout=_SILENT_SECONDS)
        return response

    def _credentials(self, method: str, url: SplitResult) -> dict[str, str]:
        """Return the login headers, but none for another server or an address that is signed."""
        if self._key is None or url[:2] != urlsplit(self._url)[:2] or url.query:
            return {}
        if self._region is None:
            return {"Authorization": f"Basic {base64.b64encode(self._key.encode()).decode()}"}
        return s3_signature(method, url, self._region, self._key, time.time() + self._skew)

    def _check_region(self, refusal: HTTPError) -> None:
        """Raise if S3 names another region, unless it redirects to a signed address."""
        region = refusal.headers.get("x-amz-bucket-region", "")
        is_misdirected = refusal.code in (301, 307, 400) and "?" not in refusal.headers.get(
            "Location", ""
        )
        if is_misdirected and REGION.fullmatch(region) and self._region not in (None, region):
            raise WrongRegionError(region) from None

    def _learn_time(self, refusal: HTTPError) -> bool:
        date = parsedate_tz(refusal.headers.get("Date", ""))
        if date is None or self._region is None or refusal.code not in (400, 401, 403):
            return False
        before, self._skew = self._skew, mktime_tz(date) - time.time()
        return abs(self._skew - before) > _TOLERATED_SKEW_SECONDS

    def _ignore_dates(self, cause: object) -> bool:
        """Stop checking dates if a certificate is not yet valid, since the clock is behind."""
        if self._tls is None or getattr(cause, "verify_code", None) != NOT_YET_VALID:
            return False
        self._tls.verify_flags |= NO_CHECK_TIME
        return True


def s3_signature(
    method: str, url: SplitResult, region: str, key: str, now: float
) -> dict[str, str]:
    """The headers of AWS Signature Version 4, for a request with no query and no body."""
    name, _, secret = key.partition(":")
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    # Proxies bring the host into this form, which would break a signature of any other.
    host = re.sub(f"{_DEFAULT_PORTS[url.scheme]}$", "", url.netloc.lower())
    headers = {"host": host, "x-amz-content-sha256": _NO_BODY, "x-amz-date": moment}
    lines, signed = [f"{header}:{value}" for header, value in headers.items()], ";".join(headers)
    request = "\n".join([method, url.path, "", *lines, "", signed, _NO_BODY])
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    digest = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        digest = hmac.digest(digest, part.encode(), "sha256")
    fields = f"Credential={name}/{scope}, SignedHeaders={signed}, Signature={digest.hex()}"
    return {**headers, "Authorization": f"AWS4-HMAC-SHA256 {fields}"}


def _redirected(url: str, location: str) -> str:
    target = urljoin(url, location)
    if urlsplit(target).scheme not in ("https", urlsplit(url).scheme):
        raise BlobStoreError("it redirects to an address that is not HTTPS", HTTPStatus.FOUND)
    return target


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except BlobStoreError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        error.close()
        phrase = next((each.phrase for each in HTTPStatus if each == error.code), "")
        raise BlobStoreError(f"it answered {error.code} {phrase}".strip(), error.code) from None
    except OSError as error:
        raise BlobStoreError(one_line(getattr(error, "reason", None) or error)) from None
    except (HTTPException, ValueError, OverflowError) as error:
        raise BlobStoreError(f"its answer is broken ({type(error).__name__})") from None
