"""One line of text that holds all that an operator, a CI job or a hub needs to reach the fleet."""

import base64
import os
import zlib
from pathlib import Path

import msgspec

from host_tools.fleet.blob_settings import BlobSettings
from sdk.base.formats import decode_versioned, is_digest
from sdk.base.text import read_text_file
from sdk.bundle.signing import Signed
from sdk.errors import InputError
from sdk.limits import MIB
from sdk.protocol.broker import Broker

SECRET_FORMAT = 1
# Lets a secret scanner recognise one.
_START = "edgeship-key-"


class KeySecret(msgspec.Struct, frozen=True, kw_only=True):
    format: int = SECRET_FORMAT
    fleet: str
    root: str
    keys: tuple[Signed, ...]
    private_key: str
    broker: Broker
    blobs: BlobSettings | None = None

    def __repr__(self) -> str:
        return f"KeySecret({self.fleet!r})"

    def reveal(self) -> str:
        packed = base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(self), 9))
        return _START + packed.decode().rstrip("=")


def parse_secret(text: str, source: str) -> KeySecret:
    """Parse a key. No error quotes the text, which is a secret."""
    text = "".join(text.split())  # Mail and terminals wrap long lines.
    advice = "Give it the whole of the file that `edge key add` wrote."
    if not text.startswith(_START):
        raise InputError(f"{source} {'holds no edgeship key' if text else 'is empty'}. {advice}")
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(base64.urlsafe_b64decode(f"{text[len(_START) :]}=="), MIB)
    except (ValueError, zlib.error):
        data = b""
    if unpacker.eof:
        secret = decode_versioned(data, KeySecret, SECRET_FORMAT, source, InputError)
        if is_digest(secret.private_key):
            return secret
    raise InputError(f"The key in {source} is cut short or damaged. {advice}")


def read_secret(path: Path) -> KeySecret:
    if _START in str(path) and len(str(path)) > 255:
        raise InputError("A key was given in the place of its file's name. Put it in EDGE_KEY.")
    return parse_secret(read_text_file(path), str(path))


def secret_in_environment() -> KeySecret | None:
    """Return the key in EDGE_KEY or EDGE_KEY_FILE, or None if neither is set.

    An empty variable is an error, because that is what CI gives for a secret that it lacks.
    """
    text, path = os.environ.get("EDGE_KEY"), os.environ.get("EDGE_KEY_FILE")
    if text is not None and path is not None:
        raise InputError("EDGE_KEY and EDGE_KEY_FILE are both set. Unset one.")
    if path == "":
        raise InputError("EDGE_KEY_FILE is empty. Name the file that `edge key add` wrote.")
    if path is not None:
        return read_secret(Path(path).expanduser())
    return None if text is None else parse_secret(text, "EDGE_KEY")
