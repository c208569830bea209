"""Gives apps a release's side files as paths, each checked against its hash."""

from __future__ import annotations

from pathlib import Path
from typing import Dict, Iterator, Mapping, Tuple

from sdk.base.text import suggest
from sdk.bundle.blob import Blob
from sdk.errors import BundleError, NoSuchPartError
from sdk.store.reader import Store


class SideFiles(Mapping[str, Path]):
    """Paths by name. A file is hashed when it is first asked for, and again if it has changed."""

    def __init__(self, release: str, files: Mapping[str, Tuple[Path, Blob]]) -> None:
        self._release, self._files = release, files
        # The names that the app has asked for.
        self.asked: set[str] = set()
        self._checked: Dict[str, Tuple[int, int, int]] = {}

    @classmethod
    def of(cls, store: Store, release: str, files: Mapping[str, Blob]) -> SideFiles:
        return cls(release, {name: (store.file_path(name, it), it) for name, it in files.items()})

    def __getitem__(self, name: str) -> Path:
        if name not in self._files:
            hint = suggest(str(name), self._files) if self._files else "Deploy one with --file."
            raise NoSuchPartError(f"'{self._release}' has no side file {name!r}. {hint}")
        self.asked.add(name)
        self._check(name)
        return self._files[name][0]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"<SideFiles {list(self._files)}>"

    def check(self) -> None:
        """Raise `BundleError` if any file is damaged."""
        for name in self._files:
            self._check(name)

    def _check(self, name: str) -> None:
        if not self._is_intact(name):
            raise BundleError(
                f"The side file {name} of '{self._release}' is damaged, or an app has written "
                "to it. A running agent restores it. Otherwise, deploy it again."
            )

    def _is_intact(self, name: str) -> bool:
        path, blob = self._files[name]
        try:
            stat = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        stamp = stat.st_ino, stat.st_ctime_ns, stat.st_size
        if self._checked.get(name) != stamp:
            if not blob.is_at(path):
                return False
            self._checked[name] = stamp
        return True
