"""Collecting where other people, an earlier release or a full disk have a say."""

import csv
import json
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import host_tools
import sdk
from sdk.app import channel_order
from sdk.errors import InputError, TrustError
from tests.bundles import X, install
from tests.image_bundles import install_image_scaler
from tests.released import run_released
from tests.system.collection.test_collection import NOISE, held, samples_of
from tests.system.fleet.test_hub import Managed
from tests.tools import edge


def as_holder_of(key, monkeypatch):
    monkeypatch.setenv("EDGE_HOME", str(key.with_name("another home")))
    monkeypatch.setenv("EDGE_KEY_FILE", str(key))


def test_a_frame_of_no_known_order_is_set_apart_and_every_file_is_private(
    agent, tmp_path, monkeypatch
):
    monkeypatch.setattr(channel_order, "_stated", {})
    install_image_scaler(agent.store.root, 2)
    model, out, frame = sdk.load("scaler"), tmp_path / "field", NOISE[:20, :30].copy()
    model.keep(frame)
    model.keep(frame, channels="rgb")
    held(agent, 2)
    out.mkdir()
    shown = edge("collect", "scaler", "-o", out).stdout
    assert "right colours" in " ".join(shown.split()) and "Added 1 sample" in shown
    [rgb], [bgr] = (out.glob(f".unusable/{order}/*.png") for order in ("rgb", "bgr"))
    assert np.array_equal(Image.open(rgb), frame)
    assert np.array_equal(Image.open(bgr), frame[..., ::-1])
    assert len(samples_of(out, model, tmp_path).feeds) == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*-*.*")} == {0o600}
    assert stat.S_IMODE((out / "suggestions.csv").stat().st_mode) == 0o600


def test_a_disk_that_fills_within_a_row_loses_nothing(agent, tmp_path):
    install(agent.store.root, 2)
    model, out, reason = sdk.load("scaler"), tmp_path / "field", "a, b " * 100
    for number in range(4):
        model.keep(X + number, reason=reason)
    held(agent, 4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(text):
        if "listing" in text:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1700, limits[1]))

    try:
        with pytest.raises(InputError, match="Nothing is lost"):
            host_tools.collect("scaler", out, progress=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [device] = host_tools.collect("scaler", out).devices
    assert len(device.samples) == 2 and not held(agent, 0).held()
    with (out / "suggestions.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["reason"] for row in csv.DictReader(file)] == [reason] * 4


@pytest.mark.full
def test_two_operators_at_once_get_everything(agent, tmp_path):
    install(agent.store.root, 2)
    model = sdk.load("scaler")
    for number in range(150):
        model.keep(X + number)
    held(agent, 150)
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda it: edge("collect", "scaler", "-o", tmp_path / it, "--json"), "ab")
        samples = [each for run in runs for each in json.loads(run.stdout)["devices"][0]["samples"]]
    assert len({np.load(each["path"])["x"].sum() for each in samples}) == 150
    assert not held(agent, 0).held()


@pytest.mark.full
def test_a_key_collects_under_the_rules_of_the_hubs_broker(tmp_path, monkeypatch):
    with Managed(tmp_path) as managed:
        key = host_tools.add_key("labeller", tmp_path / "key", collect=True).path
        agent = managed.agent(managed.enrol("cam-1")).wait_until_connected()
        monkeypatch.setenv("EDGE_STORE", agent.config.store)
        install_image_scaler(agent.store.root, 2)
        sdk.load("scaler").keep(NOISE, channels="rgb")
        folder = held(agent, 1)
        as_holder_of(key, monkeypatch)
        [device] = host_tools.collect("scaler", tmp_path / "field").devices
        assert np.array_equal(Image.open(device.samples[0].path), NOISE) and not folder.held()


@pytest.mark.full
def test_the_last_releases_edit_of_the_keys_takes_the_right_away(agent, tmp_path, monkeypatch):
    install(agent.store.root, 2)
    for _ in range(2):
        sdk.load("scaler").keep(X)
    folder = held(agent, 2)
    key = host_tools.add_key("labeller", tmp_path / "key", collect=True).path
    run_released("import host_tools; host_tools.add_key('ci', sys.argv[1])", tmp_path / "ci")
    assert [each.name for each in host_tools.list_keys().keys if each.rights] == ["owner"]
    assert len(host_tools.collect("scaler", tmp_path / "own", max=1).devices[0].samples) == 1
    as_holder_of(key, monkeypatch)  # Its file still holds the list that gave it the right.
    with pytest.raises(TrustError, match="has no right to collect"):
        host_tools.collect("scaler", tmp_path / "field")
    assert len(folder.held()) == 1
