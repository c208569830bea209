"""Looks for damage in the local device's store, as its agent would if it ran."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sdk.store.damage import find_damage
from sdk.store.reader import Store


def damage_of(store: Store, model: str) -> str | None:
    """Describe any damage to a model's files, or return None.

    The dashboard asks every few seconds, so the files are hashed again only after one has changed.
    """
    stamps = []
    for folder in (store.models, store.versions, store.blobs.folder):
        for path in sorted(folder.glob("*")):
            with suppress(OSError):
                stat = path.stat()
                stamps.append((path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return _damage(store.root, model, tuple(stamps))


@lru_cache(maxsize=64)
def _damage(root: Path, model: str, stamps: object) -> str | None:
    return find_damage(Store(root), model)
