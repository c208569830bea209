"""Downloads a catalog and its files into the hub's storage, resuming from what is on disk."""

from collections.abc import Iterator

from host_tools.hub.storage import HubStorage
from sdk.base.text import format_size
from sdk.bundle.blob import Blob
from sdk.errors import TrustError
from sdk.limits import MAX_CATALOG_BYTES, PIECES_IN_FLIGHT
from sdk.protocol import wire
from sdk.protocol.messages import Catalog, Want
from sdk.protocol.wire import Piece
from sdk.transfer.download import Download
from sdk.transfer.partial import resumed, verify_file


class Pull:
    """Each item verifies the next: the signed offer, the catalog, a parcel's index, its pieces."""

    def __init__(self, storage: HubStorage, version: str, catalog: Blob) -> None:
        self.version, self.catalog = version, catalog
        self.done, self.total = 0, catalog.size
        self._storage = storage
        self._parcels, self._partial = storage.parcels(version), storage.partial(version)
        self._downloads = self._each_download()
        self._download = next(self._downloads, None)

    @property
    def complete(self) -> bool:
        return self._download is None

    def next_want(self) -> Want | None:
        download = self._download
        if download is None or not (wanted := download.next_request(PIECES_IN_FLIGHT)):
            return None
        return Want(self.version, download.blob.sha256, wanted.start, len(wanted))

    def ask_again(self) -> None:
        if self._download is not None:
            self._download.ask_again()

    def take(self, piece: Piece) -> bool:
        """Take a piece, and return whether the pull advanced."""
        download = self._download
        if download is None or piece.blob != download.blob.sha256:
            return False
        ready = download.accept(piece.number, piece.data)
        with self._partial.path(download.blob).open("ab") as file:
            file.writelines(ready)
        self.done += sum(map(len, ready))
        if download.complete:
            self._download = next(self._downloads, None)
        return bool(ready)

    def _each_download(self) -> Iterator[Download]:
        """Yield each download in turn. The caller advances only once the last one is complete."""
        yield from self._fetch({_small(self.catalog): None})
        indexes: dict[Blob, Blob | None] = {}
        for parcel in wire.decode(self._parcels.read(self.catalog), Catalog).parcels:
            if parcel.index is not None:
                indexes[_small(parcel.index)] = None
            indexes[parcel.data] = parcel.index
        self.total += sum(blob.size for blob in indexes)
        yield from self._fetch(indexes)

    def _fetch(self, indexes: dict[Blob, Blob | None]) -> Iterator[Download]:
        storage, version = self._storage, self.version
        lacking = [
            it for it in indexes if not (storage.holds(version, it) or storage.borrow(version, it))
        ]
        self.done += sum(blob.size for blob in indexes.keys() - lacking)
        if lacking:
            storage.reserve(version, lacking)
        for blob in lacking:
            index, path = indexes[blob], self._partial.path(blob)
            download = Download(blob, self._parcels.read(index) if index else None)
            with resumed(download, path) as file:
                self.done += file.tell()
            if not download.complete:
                yield download
            try:
                verify_file(path, blob)
            except TrustError as cause:
                raise TrustError(f"{cause}. Deploy again.") from cause
            self._parcels.commit(path, blob)


def _small(blob: Blob) -> Blob:
    """Refuse a catalog or an index that is too large to read into memory."""
    if blob.size > MAX_CATALOG_BYTES:
        raise TrustError(f"a catalog or index of {format_size(blob.size)} is too large.")
    return blob
