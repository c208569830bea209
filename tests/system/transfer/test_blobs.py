"""Models by way of a blob store: plain HTTP, and a private bucket on a real S3 server."""

import base64
import os
import time
from contextlib import suppress
from types import SimpleNamespace

import boto3
import pytest
from botocore.exceptions import ClientError

import host_tools
from host_tools.cli.output import PlainConsole
from host_tools.cli.views.deploy import render_deployment
from host_tools.connection.routes import connect
from host_tools.fleet.blob_settings import READ_KEY, WRITE_KEY
from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import Fleet
from sdk.errors import LinkError
from sdk.protocol import wire
from sdk.transfer import blob_client
from sdk.transfer.blob_client import BlobClient
from tests.blob_servers import Seaweed, WebStore
from tests.processes import eventually
from tests.system.ci_job import become_ci_job
from tests.system.rig import factor_served
from tests.tools import edge

WEIGHTS = os.urandom(400_000)


def test_a_detached_deployment_is_served_by_the_store_and_a_detour_is_shown(
    rig, monkeypatch, capsys
):
    store = rig.enter_context(WebStore())
    store.authorization = f"Basic {base64.b64encode(b'cam:s3cret').decode()}"
    with pytest.raises(LinkError, match=rf"Devices could not read.*401.*{READ_KEY}"):
        host_tools.init(blobs=store.url)
    monkeypatch.setenv(READ_KEY, "cam:s3cret")
    host_tools.init(blobs=store.url)
    monkeypatch.delenv(READ_KEY)
    fleet = rig.simulate(2, target="rpi")
    first, second, third = (rig.bundle(n, target="rpi", padding=WEIGHTS) for n in (2, 3, 4))

    fleet.stop(fleet.names[1:])
    left = host_tools.deploy(first, detach=True, confirm=True)
    assert (left.succeeded, left.served_later, left.devices[1].state) == (True, True, "pending")
    assert left.uploaded_bytes > len(WEIGHTS)
    fleet.start(fleet.names[1:])
    eventually(lambda: all(fleet.versions().values()))
    assert host_tools.deploy(first, confirm=True).uploaded_bytes == 0

    become_ci_job(rig, monkeypatch)
    update = host_tools.deploy(second, confirm=True)
    received = sum(device.bytes_received for device in update.devices)
    assert update.shipment.least_bytes <= received < len(WEIGHTS) / 10, "it was no delta"
    assert [device.blob_store_unused for device in update.devices] == [None, None]

    def refuse(handler, data):
        handler.answer(403)

    def only_the_hosts_check(handler, data):
        handler.answer(200, data)

    store.faults = [only_the_hosts_check, refuse, refuse]
    detoured = host_tools.deploy(third, confirm=True)
    assert detoured.succeeded
    assert all("403 Forbidden" in device.blob_store_unused for device in detoured.devices)
    render_deployment(PlainConsole(), detoured)
    assert "sim-0002: data came through the broker" in capsys.readouterr().out
    assert "s3cret" not in fleet.log.read_text()


@pytest.fixture
def s3(rig, monkeypatch):
    """A bucket named "models"."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = rig.enter_context(Seaweed(rig.folder / "s3"))
    name, secret = server.WRITE_KEY.split(":")
    client = boto3.Session(name, secret).client("s3", "us-east-1", endpoint_url=server.endpoint)

    def is_ready():
        with suppress(ClientError):
            client.create_bucket(Bucket="models")
        with suppress(ClientError):
            return client.put_object(Bucket="models", Key="ready", Body=WEIGHTS)

    eventually(is_ready)
    return server


@pytest.mark.full
def test_a_private_bucket_serves_a_device_that_comes_back_later(rig, s3, monkeypatch):
    agent = rig.enrol()  # Its config is written before there is a store.
    url = f"s3://models/fleet/a?endpoint={s3.endpoint}"
    writing = {**os.environ, WRITE_KEY: s3.WRITE_KEY}
    assert "403" in edge("init", "--blobs", url, env=writing, status=1).stderr
    said = edge("init", "--blobs", url, "--json", env={**writing, READ_KEY: s3.READ_KEY}).stdout

    # Over boto3's threshold for an upload in parts.
    bundle = rig.bundle(2, padding=os.urandom(9_000_000))
    become_ci_job(rig, monkeypatch)
    left = edge("deploy", bundle, "--device", "cam-1", "--detach")
    assert "to 1 device (1 offline), from the blob store" in left.stderr
    assert "catch up from the blob store" in left.stdout

    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    agent.start()
    eventually(lambda: "is active" in agent.log or "must wait" in agent.log)
    assert factor_served() == 2, agent.log
    again = host_tools.deploy(bundle, devices=["cam-1"])
    assert (again.uploaded_bytes, again.devices[0].blob_store_unused) == (0, None)

    with connect(Fleet.open(), all_devices(Fleet.open()), print) as session:
        peer = session.peers["cam-1"]
        retained = wire.encode(peer.retained).decode() + peer.retained_report.decode()
    assert "sealed_key" in retained
    ledger = "".join(path.read_text() for path in agent.store.agent.glob("*.json"))
    for key in (s3.READ_KEY, s3.WRITE_KEY):
        for form in (key.partition(":")[2], base64.b64encode(key.encode()).decode()):
            assert form not in retained + ledger + agent.log + said + left.stdout + left.stderr

    monkeypatch.setattr(blob_client, "time", SimpleNamespace(**{**vars(time), "time": lambda: 9.0}))
    in_1970 = BlobClient(f"{s3.endpoint}/models", "us-east-1", s3.READ_KEY)
    with in_1970.get("ready", 1000) as (response, begins):
        assert (begins, response.read()) == (1000, WEIGHTS[1000:])
    assert in_1970._skew > 1e9, "the server never objected to the clock"
