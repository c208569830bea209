"""The agent is killed at any moment of an update. No app may notice."""

import itertools
import json
import os
import random
import time

import pytest

import sdk
from sdk.bundle.archive import open_bundle
from sdk.bundle.manifest import short
from tests.bundles import X
from tests.release_bundles import make_release
from tests.system.kills import kill_during_updates
from tests.system.rig import deploy

MEMBERS = ("det", "cls", "rec")


@pytest.fixture(autouse=True)
def one_runtime(monkeypatch):
    """Each start of the agent would try the others too."""
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", "openvino litert ncnn")


def kill_counts(few):
    soak = pytest.param(200, marks=[pytest.mark.full, pytest.mark.timeout(2400)])
    return pytest.mark.parametrize("kills", [few, soak])


def deployed(bundle):
    assert deploy(bundle, max_threads=1).state == "active"
    with open_bundle(bundle) as opened:
        return short(opened.version)


@kill_counts(4)
def test_killing_the_agent_at_any_moment_never_costs_a_call(rig, agent, kills):
    factors, answers = [1], [1]

    def update():
        factors.append(factors[-1] + 1)
        return deployed(rig.bundle(factors[-1], padding=os.urandom(2_000_000)))

    def app():
        answer, version = model.infer_with_version(X)
        assert (answer == answer[0, 0] * X).all()
        assert answers[-1] <= answer[0, 0] <= factors[-1]
        answers[-1] = answer[0, 0]
        return version

    def start_an_app():
        assert sdk.load("scaler", follow=False).fallback is None

    deploy(rig.bundle(1))
    model = sdk.load("scaler")
    kill_during_updates(agent, "scaler", kills, update, [app], start_an_app)


def read_whole(ocr, pause=0.0):
    """Return the update's number, having checked each model against the side file's factors."""
    found = {}
    for member in MEMBERS:
        found[member] = float(ocr[member].infer(X)[0, 0])
        time.sleep(pause)
    stated = json.loads(ocr.files["factors.json"].read_bytes())
    assert found == stated["factors"], "the snapshot mixes versions"
    return stated["number"]


@kill_counts(2)
def test_killing_the_agent_never_mixes_the_versions_of_a_release(rig, agent, kills):
    factors, numbers, dice = dict.fromkeys(MEMBERS, 1), itertools.count(1), random.Random(0)
    seen, outlasted = [0], set()

    def update():
        """Change the side file, and each model or not."""
        number = next(numbers)
        factors.update({member: number for member in MEMBERS if dice.random() < 0.5})
        stated = json.dumps({"number": number, "factors": factors}).encode()
        return deployed(rig.bundle(factors, make=make_release, files={"factors.json": stated}))

    def app():
        with model.snapshot() as ocr:
            number = read_whole(ocr, pause=0.02)
            assert number >= seen[-1]
            seen[-1] = number
            if model.version != ocr.version:
                outlasted.add(ocr.version)
            return ocr.version

    def start_an_app():
        with sdk.load("ocr", follow=False).snapshot() as ocr:
            read_whole(ocr)
            assert [ocr[member].fallback for member in MEMBERS] == [None] * 3

    update()
    model = sdk.load("ocr")
    with model.snapshot() as first:
        kill_during_updates(agent, "ocr", kills, update, [app], start_an_app)
        assert read_whole(first) == 1 < seen[-1]
    assert len(outlasted) >= kills // 10, "too few switches fell inside a snapshot to prove much"
    print(f"{len(outlasted)} switches fell inside a snapshot")
