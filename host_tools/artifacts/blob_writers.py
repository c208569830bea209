"""Writes to a blob store: to S3 through boto3, or to any HTTP server with PUT."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from host_tools.base.extras import install_command
from host_tools.fleet.blob_settings import WRITE_KEY, BlobSettings, Bucket, key_from
from sdk.base.text import one_line
from sdk.errors import InputError, UnavailableError
from sdk.transfer.blob_client import BlobClient, BlobStoreError

# S3 answers 403 for a missing object if the key may not list the bucket.
_MISSING = (403, 404)


class Writer(Protocol):
    def size(self, name: str) -> int | None: ...

    def upload(self, name: str, path: Path) -> None: ...

    def read(self, name: str, most: int) -> bytes | None:
        """Return up to `most` bytes of a file, past any CDN, or None if it is missing."""

    def write(self, name: str, data: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


def open_writer(settings: BlobSettings) -> Writer:
    key = key_from(WRITE_KEY) or settings.write_key
    if settings.bucket is None:
        return _HttpWriter(settings.write_url, key, settings.read_key)
    return _S3Writer(settings.bucket, key, settings.read_key)


class _HttpWriter(BlobClient):
    def __init__(self, url: str, key: str | None, read_key: str | None) -> None:
        super().__init__(url, key=key)
        self._reader = BlobClient(url, key=read_key)

    def upload(self, name: str, path: Path) -> None:
        with path.open("rb") as file:
            self.put(name, file, path.stat().st_size)

    def read(self, name: str, most: int) -> bytes | None:
        try:
            return self.read_afresh(name, most)
        except BlobStoreError as error:
            if error.status not in (401, 403):
                raise
        return self._reader.read_afresh(name, most)  # The write key may not be allowed to read.

    def write(self, name: str, data: bytes) -> None:
        self.put(name, io.BytesIO(data), len(data))


class _S3Writer:
    def __init__(self, bucket: Bucket, key: str | None, read_key: str | None) -> None:
        try:
            import boto3
            from botocore.config import Config
        except ImportError as cause:
            raise UnavailableError(
                f"Uploading to S3 needs boto3. To install it, {install_command('s3')}"
            ) from cause
        self._bucket = bucket
        config = Config(
            connect_timeout=15,
            read_timeout=60,
            retries={"mode": "standard", "total_max_attempts": 3},
            # The mode "auto" would ask the instance's metadata service for its region.
            defaults_mode="legacy",
            ignore_configured_endpoint_urls=True,
            s3={"addressing_style": "path" if bucket.endpoint else "auto"},
            # Not every S3 server takes the newer checksums; devices check each piece anyway.
            request_checksum_calculation="when_required",
        )
        with _as_blob_store_error():
            session = boto3.Session(botocore_session=_botocore_session(key))
            credentials = session.get_credentials()
            if credentials is None:
                raise InputError(
                    f"There is no key to upload to S3 with. Set {WRITE_KEY} to "
                    "ACCESS_KEY_ID:SECRET, or name a profile in AWS_PROFILE."
                )
            if read_key and read_key.partition(":")[0] == credentials.access_key:
                raise InputError(
                    "Devices would get the key that uploads. Make them one that can only read."
                )
            self._client = session.client(
                "s3", bucket.region, endpoint_url=bucket.endpoint, config=config
            )

    def size(self, name: str) -> int | None:
        try:
            with _as_blob_store_error():
                head = self._client.head_object(**self._place(name))
        except BlobStoreError as error:
            if error.status in _MISSING:
                return None
            raise
        return int(head["ContentLength"])

    def upload(self, name: str, path: Path) -> None:
        with _as_blob_store_error(), path.open("rb") as file:
            self._client.upload_fileobj(file, self._bucket.name, self._bucket.prefix + name)

    def read(self, name: str, most: int) -> bytes | None:
        try:
            with _as_blob_store_error():
                found = self._client.get_object(**self._place(name))
                with closing(found["Body"]) as body:
                    return bytes(body.read(most))
        except BlobStoreError as error:
            if error.status in _MISSING:
                return None
            raise

    def write(self, name: str, data: bytes) -> None:
        with _as_blob_store_error():
            self._client.put_object(**self._place(name), Body=data, CacheControl="no-store")

    def delete(self, name: str) -> None:
        with _as_blob_store_error():
            self._client.delete_object(**self._place(name))

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket.name, "Key": self._bucket.prefix + name}


def _botocore_session(key: str | None) -> Any:
    """Return a session that finds credentials in the environment and in profiles.

    It asks the metadata service only if AWS_EC2_METADATA_DISABLED is "false".
    """
    from botocore.session import Session

    session = Session()
    session.set_config_variable("defaults_mode", "legacy")
    if key is not None:
        session.set_credentials(*key.split(":", 1))
    elif os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        resolver = session.get_component("credential_provider")
        for provider in ("iam-role", "container-role"):
            resolver.remove(provider)
    return session


@contextmanager
def _as_blob_store_error() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = error.response.get("Error", {}).get("Code", "")
        raise BlobStoreError(one_line(f"it answered {status} {code}"), status) from None
    except BotoCoreError as error:
        raise BlobStoreError(one_line(error)) from None
