"""The operator's commands, and what each must leave on the device."""

import itertools
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import host_tools
from sdk.bundle.archive import open_bundle
from sdk.bundle.manifest import short
from tests.bundles import scaler
from tests.release_bundles import make_release
from tests.system.faults.app import FACTORS_FILE, MEMBERS

WORKS = ("deployment", "release update", "shadow", "promotion", "rollback", "bad version")
# Enough for a download of several pieces.
_PADDING_BYTES = 300_000
_ON_THE_DEVICE = {"devices": ["cam-1"], "timeout": 240}


class Version(NamedTuple):
    name: str
    # What each member multiplies by.
    factors: dict


class Wanted(NamedTuple):
    """What status must show for a model, and its apps must get."""

    active: Version | None = None
    previous: Version | None = None
    shadow: Version | None = None
    state: str = "active"


class Work(NamedTuple):
    kind: str
    model: str
    command: Callable
    # The state that the command must report.
    outcome: str
    before: Wanted
    after: Wanted

    @property
    def fetches(self):
        return self.kind not in ("promotion", "rollback")


class Operator:
    def __init__(self, rig, dice):
        self.wanted = dict.fromkeys(MEMBERS, Wanted())
        self._rig, self._dice = rig, dice
        self._numbers, self._members = itertools.count(1), {}

    def choose(self, struck):
        """Return a possible work, of the kind that the fewest faults have `struck` so far."""
        possible = [("deployment", "scaler"), ("release update", "ocr")]
        for model, now in self.wanted.items():
            possible += [("shadow", model), ("promotion" if now.shadow else "bad version", model)]
            # After a rejection, a rollback takes back only that.
            possible += [("rollback", model)] * bool(now.previous and now.state == "active")
        self._dice.shuffle(possible)
        return self.order(*min(possible, key=lambda each: struck[each[0]]))

    def order(self, kind, model):
        now, outcome = self.wanted[model], "active"
        if kind == "promotion":
            command, after = partial(host_tools.promote, model), Wanted(now.shadow, now.active)
        elif kind == "rollback":
            command, after = partial(host_tools.rollback, model), Wanted(now.previous)
        else:
            bundle, version = self._build(model, is_bad=kind == "bad version")
            command = partial(host_tools.deploy, bundle, shadow=kind == "shadow", max_threads=1)
            after = Wanted(version, now.active)
            if kind == "shadow":
                outcome, after = "shadow", now._replace(shadow=version)
            elif kind == "bad version":
                outcome, after = "rejected", now._replace(state="rejected")
        self.wanted[model] = after
        return Work(kind, model, partial(command, **_ON_THE_DEVICE), outcome, now, after)

    def _build(self, model, *, is_bad):
        """A release gets a new side file, and keeps each of its last members or not."""
        number, members = next(self._numbers), {}
        for name in MEMBERS[model]:
            if model == "scaler" or name not in self._members or self._dice.random() < 0.5:
                padding = self._dice.randbytes(_PADDING_BYTES)
                self._members[name] = {"factor": number, "padding": padding}
            members[name] = self._members[name]
        if is_bad:  # The last member fails its race, after the others have passed theirs.
            members[name] = {"factor": number, "variants": {"onnx-fp32": scaler(-number)}}
        factors = {name: each["factor"] for name, each in members.items()}
        if model == "scaler":
            bundle = self._rig.bundle(**members[model])
        else:
            stated = json.dumps({"number": number, "factors": factors}).encode()
            bundle = self._rig.bundle(members, make=make_release, files={FACTORS_FILE: stated})
        with open_bundle(bundle) as opened:
            return bundle, Version(short(opened.version), factors)
