"""What a host or a hub stored or heard in the first release must open for ever."""

import base64
import json
import re
import shutil
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing

import msgspec
import pytest

import sdk
from host_tools.artifacts.version_store import VersionStore
from host_tools.benchmark.runs import bench_history
from host_tools.connection.hub import messages
from host_tools.fleet.devices import Device, all_devices, register
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import parse_secret, read_secret
from host_tools.fleet.order_store import read_orders
from host_tools.graph.surgery.splitting import Chain
from host_tools.hub.broker.authority import issue_certificate, revocation_list
from host_tools.hub.config import read_hub_config
from sdk.errors import EdgeError, InputError
from sdk.protocol.trust import Trust
from sdk.setup.device_config import read_config
from tests.bundles import X
from tests.formats import (
    FIRST,
    NEWER,
    as_json,
    check_document,
    check_message,
    lost,
    through_file,
    with_added_fields,
)
from tests.tools import ROOT


@pytest.fixture
def fleet(edge_home):
    shutil.copytree(FIRST / "home", edge_home, dirs_exist_ok=True)
    return Fleet.open()


def execute(path, statement, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def test_the_home_still_signs_for_its_devices(fleet):
    config, [device] = read_config(FIRST / "agent.toml"), all_devices(fleet)
    assert (fleet.id, fleet.root_key().public) == (config.fleet, config.root_key)
    assert fleet.deploy_key().public in fleet.trust.deploy_keys
    assert (device.name, device.target, device.tags) == ("cam-1", "rpi", {"site": "north"})
    assert device.ssh.destination == "pi@127.0.0.1"
    assert issue_certificate(fleet, "device", device.key).startswith("-----BEGIN CERTIFICATE")


def test_the_standing_order_names_a_version_that_can_still_be_sent(fleet):
    [order] = read_orders(fleet)
    entry, version_store = order.given.entry, VersionStore(fleet)
    assert (entry.model, order.target, order.tags) == ("scaler", "rpi", {"site": "north"})
    assert version_store.release(entry.version).name == "scaler"
    assert all(path.exists() for path in version_store.files(entry.version, entry.catalog).values())


def test_the_history(fleet):
    [device] = all_devices(fleet)
    with open_history(fleet) as history:
        report, seen = history.last_report(device)
        [point] = history.latencies("scaler")
        assert history.retained(device)
        assert not history.events.has_events()  # The tables that it lacked have been added.
    assert (report.models["scaler"].state, seen) == ("active", 1_700_000_000)
    assert (point.device, point.p50_ms, point.calls) == ("cam-1", 0.5, 40)


def test_a_benchmarks_run(fleet):
    path = fleet.folder / "history.sqlite"
    [(text,)], [run] = execute(path, "SELECT run FROM benchmarks"), bench_history().runs
    assert lost(json.loads(text), as_json(run)) == [] and run.measured[0].p50_ms == 0.375
    later = json.dumps(with_added_fields(json.loads(text), run))
    execute(path, "UPDATE benchmarks SET run = ?", later)
    assert bench_history().runs == (run,)


def test_the_parts_of_a_split_model():
    """Users' own code reads the list, so today's must still have every field that it had."""
    written = json.loads((FIRST / "parts/parts.json").read_bytes())
    chain, tensors = msgspec.convert(written, Chain), {"x": X}
    assert lost(written, as_json(chain)) == [] and (chain.format, len(chain.parts)) == (1, 2)
    for part in chain.parts:
        feeds = {spec.name: tensors[spec.name] for spec in part.inputs}
        tensors |= sdk.load(FIRST / "parts" / part.file).infer(feeds)
    assert tensors["y"].tolist() == (3 * X).tolist()


def test_no_fixture_names_the_computer_that_wrote_it():
    for path in sorted(path for path in FIRST.rglob("*") if path.is_file()):
        assert not re.search(rb"""["' ]/(home|root|tmp|Users)/""", path.read_bytes()), path


def test_the_fleets_file(fleet):
    path = fleet.folder / "fleet.json"
    check_document(path.read_bytes(), through_file(path, lambda: Fleet.open().settings), EdgeError)


@pytest.mark.parametrize(
    ("name", "read"), [("standing.json", read_orders), ("revoked.json", revocation_list)]
)
def test_the_homes_other_documents(fleet, name, read):
    path = fleet.folder / name
    before, read_bytes = read(fleet), through_file(path, lambda: read(fleet))
    assert read_bytes(b'{"added_later":1,' + path.read_bytes()[1:]) == before
    with pytest.raises(EdgeError, match="Upgrade edgeship"):
        read_bytes(b'{"format":%d}' % NEWER)


def use_databases(fleet):
    [device] = all_devices(fleet)
    register(fleet, Device(device.name, device.key, "rpi", {"site": "south"}))
    with open_history(fleet) as history:
        history.keep_report(device, history.last_report(device).report, online=True)
        history.keep_retained(device, b"desired", None)
        return all_devices(fleet)[0].tags, history.retained(device)


@pytest.mark.parametrize("name", ["roster.sqlite", "history.sqlite"])
def test_a_database_may_gain_columns_and_a_newer_one_is_left_alone(fleet, name):
    path = fleet.folder / name
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    for (table,) in execute(path, tables):
        execute(path, f"ALTER TABLE {table} ADD COLUMN added_later TEXT")
    assert use_databases(fleet) == ({"site": "south"}, (b"desired", None))

    execute(path, f"PRAGMA user_version = {NEWER}")
    before = path.read_bytes()
    with pytest.raises(EdgeError, match="Upgrade edgeship"):
        use_databases(fleet)
    assert path.read_bytes() == before


def test_the_hubs_config(fleet, tmp_path):
    config = read_hub_config(FIRST / "hub.toml")
    trust = Trust.pinned(config.fleet, config.root_key).updated(config.keys, pytest.fail)
    assert (trust.deploy_keys, config.mosquitto.port) == (fleet.trust.deploy_keys, 8883)
    read = through_file(tmp_path / "hub.toml", lambda: read_hub_config(tmp_path / "hub.toml"))
    data = (FIRST / "hub.toml").read_bytes()
    with pytest.raises(InputError, match=rf"format {NEWER}.*Upgrade edgeship"):
        read(data.replace(b"format = 1", b"format = %d\nlater = 1" % NEWER))
    with pytest.raises(InputError, match=r"no setting 'later'.*upgrade"):
        read(b"later = 1\n" + data)


def test_an_operators_key():
    assert Fleet.open(secret=read_secret(FIRST / "operator.key")).can_sign

    def read(data):
        packed = base64.urlsafe_b64encode(zlib.compress(data)).decode()
        return parse_secret(f"edgeship-key-{packed}", "The key")

    packed = (FIRST / "operator.key").read_text().strip().removeprefix("edgeship-key-")
    check_document(zlib.decompress(base64.urlsafe_b64decode(f"{packed}==")), read, InputError)


@pytest.mark.parametrize("name", ["HubStatus", "HubRequest", "HubAnswer"])
def test_a_message_of_the_hub(fleet, name):
    check_message(getattr(messages, name), fleet.trust)


@pytest.mark.full
def test_the_script_for_the_next_format_writes_every_kind_of_message(tmp_path):
    script = [sys.executable, "-m", "tests.fixtures.formats.make", tmp_path / "next"]
    subprocess.run(script, cwd=ROOT, check=True)
    for folder in ("messages", "socket", "bench"):
        for released in (FIRST / folder).iterdir():
            assert (tmp_path / "next" / folder / released.name).exists()
