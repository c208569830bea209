"""What the first release wrote, and ways to make it look as if a later one had."""

import json
from pathlib import Path

import msgspec
import pytest

from sdk.errors import TrustError
from sdk.protocol import wire

FIRST = Path(__file__).parent / "fixtures" / "formats" / "1"
# Above every format that there will be.
NEWER = 99
# The fixtures keep the names that the first release's classes had.
_FIRST_NAMES = {
    "BenchOutcome": "Outcome",
    "BenchRequest": "Order",
    "DiscoveryCall": "RollCall",
    "FleetDocument": "Dossier",
}


def first_name(kind):
    return _FIRST_NAMES.get(kind.__name__, kind.__name__)


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def lost(written, read, where="$"):
    """The places in the JSON value `written` that `read` lacks, or holds otherwise."""
    if isinstance(written, dict) and isinstance(read, dict):
        pairs = [(key, value, read.get(key, ...)) for key, value in written.items()]
    elif isinstance(written, list) and isinstance(read, list) and len(written) == len(read):
        pairs = list(zip(range(len(read)), written, read))
    else:
        return [] if written == read else [where]
    return [place for key, old, new in pairs for place in lost(old, new, f"{where}.{key}")]


def with_added_fields(written, value):
    """`written`, the JSON of `value`, with one more field in every struct at any depth."""
    if isinstance(written, dict) and isinstance(value, msgspec.Struct):
        held = {k: with_added_fields(v, getattr(value, k, None)) for k, v in written.items()}
        return {"added_later": {"any": [1, None]}, **held}
    if isinstance(written, dict) and isinstance(value, dict):
        return {key: with_added_fields(each, value.get(key)) for key, each in written.items()}
    if isinstance(written, list) and isinstance(value, (list, tuple)):
        return list(map(with_added_fields, written, value))
    return written


def newer(written):
    """A newer format may keep nothing but the number."""
    return {**dict.fromkeys(written, 0.5), "format": NEWER}


def check_document(data, read, error):
    """`read` loses nothing of `data`, ignores added fields, and refuses a newer format."""
    written, value = json.loads(data), read(data)
    assert lost(written, as_json(value)) == []
    assert read(json.dumps(with_added_fields(written, value)).encode()) == value
    with pytest.raises(error, match=rf"format {NEWER}.*Upgrade edgeship"):
        read(json.dumps(newer(written)).encode())
    return value


def check_message(kind, trust):
    data = (FIRST / f"messages/{first_name(kind)}.json").read_bytes()
    verified = wire.verify(data, kind, trust.deploy_keys, trust.fleet, "cam-1")
    payload = json.loads(data)["payload"].encode()
    assert check_document(payload, lambda each: wire.decode(each, kind), TrustError) == verified


def through_file(path, read):
    """A function that reads the given bytes as the content of `path`."""

    def read_bytes(data):
        path.write_bytes(data)
        return read()

    return read_bytes
