"""Archives finished removals outside the ledger, and reads one when its model returns.

Without them, a host that never heard of a removal could bring the model back with an old entry.
"""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path
from typing import Dict, Mapping

import msgspec

from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned, is_too_new
from sdk.bundle.signing import Signed
from sdk.errors import BundleError
from sdk.limits import MAX_REMOVED_NAMES
from sdk.store.reader import Store, read_stored

log = logging.getLogger("edgeship")
REMOVALS_FORMAT = 1
_SHARDS = 256


class _Shard(msgspec.Struct, kw_only=True):
    format: int = REMOVALS_FORMAT
    # By model, oldest first.
    entries: Dict[str, Signed] = {}


class Removals:
    def __init__(self, store: Store) -> None:
        self._folder = store.removals

    def find(self, model: str) -> Signed | None:
        try:
            return _read(self._path(model)).get(model)
        except (OSError, BundleError) as error:
            log.warning("Whether '%s' was once removed is not known: %s", model, error)
            return None

    def keep(self, entries: Mapping[str, Signed]) -> bool:
        """Write the removals to disk, and return whether that succeeded."""
        shards: dict[Path, dict[str, Signed]] = {}
        for model, signed in entries.items():
            shards.setdefault(self._path(model), {})[model] = signed
        try:
            for path, new in shards.items():
                older = [each for each in _read(path).items() if each[0] not in new]
                newest = dict([*older, *new.items()][-(MAX_REMOVED_NAMES // _SHARDS) :])
                self._folder.mkdir(exist_ok=True)
                write_atomically(path, msgspec.json.encode(_Shard(entries=newest)))
        except (OSError, BundleError) as error:
            log.warning("Finished removals stay in the ledger for now: %s", error)
            return False
        return True

    def clear(self) -> None:
        for path in self._folder.glob("*.json"):
            path.unlink()

    def _path(self, model: str) -> Path:
        return self._folder / f"{hashlib.sha256(model.encode()).digest()[0] % _SHARDS:02x}.json"


def _read(path: Path) -> dict[str, Signed]:
    try:
        data = read_stored(path)
        return decode_versioned(data, _Shard, REMOVALS_FORMAT, str(path), BundleError).entries
    except FileNotFoundError:
        return {}
    except BundleError as error:
        if is_too_new(error):
            raise
        log.warning("%s", error)
        return {}
