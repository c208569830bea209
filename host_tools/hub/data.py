"""The hub's data folder.

hub.json     marks the folder as a hub's, and has its format
fleet.json, roster.sqlite, standing.json, history.sqlite   as in an operator's `EDGE_HOME`
versions/    the model data that it serves, and keeps for rollbacks
mosquitto/   the files of the broker that it runs
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from host_tools.fleet.home import Fleet, FleetFile, keep_private, log_refusal
from host_tools.hub.config import HubConfig
from sdk.base.files import write_atomically
from sdk.base.formats import decode_versioned
from sdk.base.locks import locked
from sdk.errors import InputError
from sdk.protocol.trust import Trust

DATA_FORMAT = 1
_MARK, _LOCK = "hub.json", "hub.lock"


class _Mark(msgspec.Struct):
    format: int = DATA_FORMAT


@contextmanager
def open_data(folder: Path, config: HubConfig) -> Iterator[Fleet]:
    """Lock the folder against other hubs, and yield it as a home with no key.

    `edge dashboard` can run on it too.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    mark = folder / _MARK
    if mark.exists():
        decode_versioned(mark.read_bytes(), _Mark, DATA_FORMAT, str(mark))
    elif any(not _is_harmless(path.name) for path in folder.iterdir()):
        raise InputError(
            f"{folder} holds files that are not a hub's, and a hub deletes what it does not need. "
            "Give --data an empty folder."
        )
    keep_private(folder)
    with locked(folder / _LOCK, 0, "Another hub"):
        if not mark.exists():
            write_atomically(mark, msgspec.json.encode(_Mark()))
        settings = FleetFile(id=config.fleet, root=config.root_key, keys=config.keys)
        trust = Trust.pinned(config.fleet, config.root_key).updated(config.keys, log_refusal)
        fleet = Fleet(folder, settings, trust).keyless_copy(folder, config.own_broker().inlined())
        if fleet.trust.narrowed(config.broker) != config.broker:
            raise InputError(
                "This config's credentials have been replaced. Give --config the newest file that "
                "`edge hub init` wrote."
            )
        yield fleet


def _is_harmless(name: str) -> bool:
    """Whether a new disk, a file manager or an interrupted first start may have left this file."""
    return name in ("lost+found", ".DS_Store", _LOCK) or name.startswith(f".{_MARK}")
