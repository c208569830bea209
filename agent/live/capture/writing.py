"""In the evaluator: judges a sampled call, and writes it to the folder of captures."""

from __future__ import annotations

import time
from functools import lru_cache
from pathlib import Path
from typing import Sequence

from agent.live.audit.plan import audited_readings
from agent.live.audit.repeats import sketch_if_new
from agent.live.capture.capturer import Written
from agent.live.capture.doubt import doubt
from agent.live.samples import LiveCall
from sdk.app.inputs import InputChecker
from sdk.app.metering.meter import holds_nan
from sdk.base.text import file_trouble
from sdk.bundle.manifest import Manifest
from sdk.captures.folder import CaptureFolder
from sdk.captures.making import make_capture
from sdk.captures.record import DISAGREED, KEPT, UNCERTAIN, About
from sdk.errors import BusyError
from sdk.store.reader import Store


def write_kept(root: Path, call: LiveCall) -> Written:
    """The app has made the capture, since only it has the frame."""
    return _write(root, call.about.subject.name, KEPT, call.feeds[KEPT].tobytes())


def capture_call(
    root: Path, call: LiveCall, disagreement: str | None, seen: Sequence[bytes]
) -> Written:
    """Write a call that has a `disagreement` or is uncertain, unless it is like one `seen`."""
    subject = call.about.subject
    manifest = _manifest(root, subject.version)
    interface = manifest.interface
    reason = disagreement or doubt(audited_readings(manifest), call.outputs)
    if reason is None or holds_nan(call.feeds):
        return Written()
    feeds = InputChecker(subject.name, interface.inputs).from_mapping(call.feeds)
    if (sketch := sketch_if_new(manifest, feeds, seen)) is None:
        return Written()
    pointer = Store(root).pointer(subject.model)
    releases = (each for each in (pointer.installed if pointer else ()) if subject.within(each))
    about = About(
        model=subject.name,
        version=next((each.version for each in releases), subject.version),
        variant=call.about.variant,
        kind=DISAGREED if disagreement else UNCERTAIN,
        reason=reason,
        time=max(0.0, time.time()),
    )
    data = make_capture(about, interface, feeds, call.outputs).encode()
    return _write(root, subject.name, about.kind, data)._replace(sketch=sketch)


def _write(root: Path, model: str, kind: str, data: bytes) -> Written:
    try:
        CaptureFolder(root).add(model, kind, data)
    except BusyError as error:
        return Written(fault=str(error))
    except OSError as error:
        return Written(fault=file_trouble(error, "write"))
    return Written(len(data))


@lru_cache(8)
def _manifest(root: Path, version: str) -> Manifest:
    return Store(root).manifest(version)
