"""Describes a release over HTTP, and serves its side files."""

from __future__ import annotations

from typing import Any

from starlette.responses import FileResponse

from agent.http.served import ServedVersion
from sdk.bundle.release import ONLY, full_name

VERSION_HEADER = "Model-Version"


def describe_release(served: ServedVersion) -> dict[str, Any]:
    """Return the metadata of a release. One of a single model adds that model's to it."""
    return {
        "name": served.name,
        "versions": [served.version],
        "platform": "edgeship_bundle",
        "inputs": [],
        "outputs": [],
        "members": [full_name(served.name, each) for each in served.models if each != ONLY],
        "files": list(served.files),
    }


class SideFileResponse(FileResponse):
    def __init__(self, served: ServedVersion, name: str) -> None:
        # A browser must not run a side file that happens to be a page.
        headers = {VERSION_HEADER: served.version, "X-Content-Type-Options": "nosniff"}
        # A cache would go on giving the last version's file.
        headers["Cache-Control"] = "no-store"
        super().__init__(served.files[name], headers=headers, media_type="application/octet-stream")
        self._served = served  # It keeps the file on the disk until it is sent.
