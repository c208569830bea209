"""Keeping and collecting, with real agents behind Mosquitto."""

import base64
import csv
import json
import secrets
import select
import shutil
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from paho.mqtt import publish
from PIL import Image

import host_tools
import sdk
from host_tools.connection.routes import connect
from host_tools.fleet.devices import all_devices
from host_tools.fleet.home import Fleet
from host_tools.fleet.key_secret import read_secret
from host_tools.samples.loading import load_samples
from sdk.base.paths import local_store
from sdk.base.progress import ignore_progress
from sdk.bundle.signing import SigningKey
from sdk.captures.folder import CaptureFolder
from sdk.captures.record import KEPT
from sdk.errors import EdgeError, TrustError
from sdk.interface import Scores
from sdk.processing.images import prepare_image
from sdk.protocol.broker import Broker
from sdk.protocol.channels import Channel
from sdk.protocol.collecting import DeleteCaptures, ListCaptures
from sdk.protocol.messages import Request
from sdk.protocol.topics import Topics
from tests.bundles import X, install
from tests.image_bundles import LETTERBOX, install_image_scaler
from tests.processes import eventually
from tests.release_bundles import install_release
from tests.released import as_released, run_released
from tests.serving import run_app
from tests.stateful import install_summing
from tests.system.rig import deploy
from tests.system.serving.test_audit import overhear
from tests.tools import ROOT, edge

REASON = '=HYPERLINK("x"), ../naïve\nline'
NOISE = np.random.RandomState(0).randint(0, 256, (300, 400, 3), np.uint8)


def held(agent, count):
    folder = CaptureFolder(agent.store.root)
    eventually(lambda: len(folder.held()) >= count)
    return folder


def samples_of(folder, model, scratch):
    return load_samples({"samples": folder}, model._source.loaded.interface, scratch)


def test_frames_come_back_whole_and_the_broker_sees_nothing(rig, agent, tmp_path):
    install_image_scaler(agent.store.root, 2, scores=Scores("y", "softmax"))
    heard, model, out = overhear(rig), sdk.load("scaler"), tmp_path / "field"
    tensor = prepare_image(NOISE[:40, :50], LETTERBOX)
    model.keep(NOISE[..., ::-1].copy(), channels="bgr", reason=REASON)
    model.keep(tensor)
    folder = held(agent, 2)
    stored = [folder.read(each, 0, each.size) for each in folder.held()]
    assert "scaler: inputs wait for `edge collect`: 2 kept" in edge("status").stdout

    [device] = json.loads(edge("collect", "scaler", "-o", out, "--json").stdout)["devices"]
    assert (device["left"], device["error"], folder.held()) == (0, None, [])
    frame, undone = (np.asarray(Image.open(each["path"])) for each in device["samples"])
    assert np.array_equal(frame, NOISE)
    assert np.abs(prepare_image(undone, LETTERBOX) - tensor).max() <= 0.51 / 255 / 0.5
    with (out / "suggestions.csv").open(encoding="utf-8-sig", newline="") as file:
        first, _ = csv.DictReader(file)
    assert (first["reason"], first["device"]) == (f"'{REASON}", "cam-1")
    note = json.loads((out / first["file"]).with_suffix(".json").read_bytes())
    assert (note["reason"], note["version"], note["labelled_by"]) == (
        REASON,
        model.version,
        "model",
    )
    assert note["suggestions"][0]["name"] == first["model_labelled_class"]
    samples = samples_of(out, model, tmp_path)
    assert (len(samples.feeds), samples.labels) == (2, None)

    shutil.copytree(out, tmp_path / "days/monday")
    shutil.copytree(out, tmp_path / "days/tuesday")
    assert samples_of(tmp_path / "days", model, tmp_path).labels is None

    replies = [json.loads(json.loads(it)["payload"]) for it in heard if b'\\"body\\":\\"' in it]
    seen = b"".join([*heard, *(base64.b64decode(each["body"]) for each in replies)])
    assert sum(len(each["body"]) for each in replies) > NOISE.size
    secret = (b"HYPERLINK", NOISE[5].tobytes()[:24], *(each[-40:-16] for each in stored))
    assert not [each for each in secret if each in seen]


def test_an_interrupted_collection_resumes_and_spares_the_users_files(rig, agent, tmp_path):
    install_image_scaler(agent.store.root, 2)
    model, out = sdk.load("scaler"), tmp_path / "field"
    for _ in range(2):
        model.keep(NOISE, channels="rgb")
    folder = held(agent, 2)
    first = folder.held()[0]
    data = folder.read(first, 0, first.size)
    out.mkdir()
    (out / "suggestions.csv").write_text("my own table")

    def cut(text):
        if any(path.stat().st_size > first.size / 2 for path in out.glob(".collect/*.part")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        host_tools.collect("scaler", out, progress=cut)
    agent.kill()
    agent.start().wait_until_connected(times=2)
    [device] = host_tools.collect("scaler", out, max=1).devices
    assert 0 < device.bytes_received < first.size / 2 and device.left == 1
    [sample] = device.samples
    assert np.array_equal(np.asarray(Image.open(sample.path)), NOISE)

    sample.path.write_bytes(b"edited")
    folder.add("scaler", KEPT, data)  # As if the device had missed the word to delete it.
    damaged = folder.path / folder.held()[0].file_name
    damaged.write_bytes(damaged.read_bytes()[:1000])
    folder.add("scaler", KEPT, b"no capture")
    [device] = host_tools.collect("scaler", out).devices
    assert not device.samples and "damaged on the device" in device.notes[0]
    assert "stays on the device" in device.error and len(folder.held()) == 1
    assert sample.path.read_bytes() == b"edited"
    assert (out / "suggestions.csv").read_text() == "my own table"


def test_only_a_key_with_the_right_gets_anything(rig, agent, tmp_path, monkeypatch):
    install(agent.store.root, 2)
    sdk.load("scaler").keep(X)
    folder, keys = held(agent, 1), {}
    for name, options in (("ci", {}), ("viewer", {"watch": True}), ("gone", {"collect": True})):
        keys[name] = host_tools.add_key(name, tmp_path / name, **options).path
    edge("key", "add", "labeller", "--collect", "-o", tmp_path / "labeller")
    host_tools.revoke_key("gone")
    listed = {each.name: each.rights for each in host_tools.list_keys().keys}
    assert [name for name in listed if listed[name]] == ["owner", "labeller"]
    assert "labeller" in run_released("import host_tools; print(host_tools.list_keys())")

    fleet, heard = Fleet.open(), overhear(rig)
    topic = Topics("edgeship", fleet.id).of("cam-1", Channel.REQUEST)
    with connect(fleet, all_devices(fleet), ignore_progress) as session:
        peer = session.peers["cam-1"]

        def ask(key, query, request_id=None):
            """Return the device's reply, without the checks of the host's own code."""
            request = Request.of(query, request_id or secrets.token_hex(8), peer.hello.session)
            heard.clear()
            payload = Channel.REQUEST.encode(request, key, fleet.id, "cam-1")
            publish.single(topic, payload, 1, hostname="127.0.0.1", port=rig.mosquitto.port)
            session.ask(peer, ListCaptures("last", KEPT))
            eventually(lambda: any(b'\\"body\\"' in each for each in heard))
            texts = (json.loads(each).get("payload", "{}") for each in heard if each[:1] == b"{")
            messages = (each for each in map(json.loads, texts) if each.get("id") == request.id)
            return next((each for each in messages if "action" not in each), None)

        ci, viewer, gone = (SigningKey(read_secret(path).private_key) for path in keys.values())
        for query in (ListCaptures("scaler", KEPT), DeleteCaptures((folder.held()[0].file_name,))):
            assert "has no right to collect" in ask(ci, query)["error"]
            assert ask(viewer, query) is None and ask(gone, query) is None
        assert ask(fleet.deploy_key(), ListCaptures("scaler", KEPT), "once")["body"]
        assert ask(fleet.deploy_key(), ListCaptures("scaler", KEPT), "once") is None
        with pytest.raises(EdgeError, match="names no capture"):
            session.ask(peer, DeleteCaptures(("../cam-1.toml",)))
    assert len(folder.held()) == 1

    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "another home"))
    monkeypatch.setenv("EDGE_KEY_FILE", str(keys["ci"]))
    with pytest.raises(TrustError, match="--collect"):
        host_tools.collect("scaler", tmp_path / "field")
    monkeypatch.setenv("EDGE_KEY_FILE", str(tmp_path / "labeller"))
    assert len(host_tools.collect("scaler", tmp_path / "field").devices[0].samples) == 1


@pytest.mark.full
def test_members_several_inputs_and_states_come_back_as_samples(rig, agent, tmp_path):
    out = tmp_path / "field"
    install_release(agent.store.root, {"det": 2, "rec": 3})
    members = {"det": sdk.load("ocr/det"), "rec": sdk.load("ocr/rec")}
    for number, model in enumerate(members.values()):
        model.keep(X + number)
    members["rec"].keep(X * np.nan)
    held(agent, 3)
    [device] = host_tools.collect("ocr", out).devices
    assert "holds NaN" in device.notes[0]
    for number, (name, model) in enumerate(members.items()):
        [feed] = samples_of(out / name, model, tmp_path).feeds
        assert np.array_equal(feed["x"], X + number)

    install_image_scaler(agent.store.root, 2, gain_is_input=True)
    model = sdk.load("scaler", follow=False)
    model.keep(NOISE, channels="rgb", other_inputs={"gain": [3.0]})
    held(agent, 1)
    host_tools.collect("scaler", out / "two")
    [feed] = samples_of(out / "two", model, tmp_path).feeds
    assert feed["gain"] == 3 and np.array_equal(feed["x"], prepare_image(NOISE, LETTERBOX))
    assert len(list(out.glob("two/.previews/*.png"))) == 1

    install_summing(agent.store.root, 2)
    model, ones = sdk.load("scaler"), np.ones((1, 4), np.float32)
    with model.stream() as stream:
        for _ in range(3):
            stream.infer(ones)
            stream.keep(ones)
    held(agent, 3)
    host_tools.collect("scaler", out / "steps")
    samples = samples_of(out / "steps", model, tmp_path)
    assert sorted(feed["sum"][0, 0] for feed in samples.feeds) == [0, 2, 4]
    assert [len(each) for each in samples.sequences] == [1, 1, 1]


@pytest.mark.full
def test_an_old_agent_takes_the_new_key_list_and_is_named(rig, tmp_path, monkeypatch):
    agent = as_released(rig.enrol()).start().wait_until_connected()
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    key = host_tools.add_key("labeller", tmp_path / "key", collect=True).path
    bundle = rig.bundle(2)
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "another home"))
    monkeypatch.setenv("EDGE_KEY_FILE", str(key))
    assert deploy(bundle).state == "active"
    shown = edge("collect", "scaler", "-o", tmp_path / "field", status=1).stdout
    assert "cam-1: Its agent is too old" in shown and "edge device add cam-1" in shown
    app = run_app("sdk.load('scaler').keep(X)")
    assert "The agent is too old" in app.stderr


@pytest.mark.full
def test_kept_frames_of_a_real_model_go_round_into_a_deployment(tmp_path):
    images = np.load(ROOT / "examples/fashion.npz")["image"][:30, 0]
    frames = np.rint((images - images.min()) / np.ptp(images) * 255).astype(np.uint8)
    deployment = ("deploy", ROOT / "examples/fashion.onnx", "--variant", "onnx-fp32")
    deployment += ("--fit", "stretch", "--scale", "1/255")
    edge(*deployment)
    model = sdk.load("fashion")
    for frame in frames:
        model.keep(frame)
    eventually(lambda: len(CaptureFolder(local_store()).held()) == 30)
    assert "30 kept" in edge("status").stdout
    assert "Added 30 samples" in edge("collect", "fashion", "-o", tmp_path / "field").stdout
    assert (
        "Nothing of the kind waits" in edge("collect", "fashion", "-o", tmp_path / "field").stdout
    )
    notes = [json.loads(path.read_bytes()) for path in (tmp_path / "field").glob("*.json")]
    for note in notes:
        frame = np.asarray(Image.open(tmp_path / "field" / note["file"]))
        assert (
            note["suggestions"][0]["class_id"] == model.classify(frame, channels="grey")[0].class_id
        )
    edge(*deployment, "--samples", tmp_path / "field")
    assert len(notes) == 30


class SlowLink(socketserver.ThreadingTCPServer):
    """Passes a device's bytes to the broker at 20 kB a second, and is cut once on the way."""

    daemon_threads = True

    def __init__(self, broker_port):
        super().__init__(("127.0.0.1", 0), None)
        self.broker_port, self.sent = broker_port, 0

    def finish_request(self, device, address):
        with socket.create_connection(("127.0.0.1", self.broker_port)) as broker, suppress(OSError):
            while True:
                for end in select.select([device, broker], [], [])[0]:
                    if not (data := end.recv(2000)):
                        return
                    (broker if end is device else device).sendall(data)
                    if end is device:
                        time.sleep(len(data) / 20_000)
                        self.sent += len(data)
                        if self.sent - len(data) < 200_000 <= self.sent:
                            return


@pytest.mark.full
def test_a_slow_link_that_is_cut_carries_a_collection_and_a_deployment(rig, tmp_path, monkeypatch):
    link = rig.enter_context(SlowLink(rig.mosquitto.port))
    threading.Thread(target=link.serve_forever, daemon=True).start()
    rig.callback(link.shutdown)
    agent = rig.device(broker=Broker.on_loopback(link.server_address[1]))
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    install_image_scaler(agent.store.root, 2)
    for _ in range(2):
        sdk.load("scaler").keep(NOISE, channels="rgb")
    held(agent, 2)
    with ThreadPoolExecutor() as pool:
        collecting = pool.submit(host_tools.collect, "scaler", tmp_path / "field")
        eventually(lambda: link.sent > 50_000)
        assert deploy(rig.bundle(3, name="other")).state == "active"
        assert not collecting.done()
        [device] = collecting.result().devices
    assert [np.array_equal(Image.open(each.path), NOISE) for each in device.samples] == [True] * 2
    assert agent.log.count("is connected to") > 1
