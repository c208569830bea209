"""What a device stored or heard in the first release must open for ever."""

import json
import shutil
import zipfile
from functools import partial
from typing import Union

import msgspec
import pytest

import sdk
from agent.deployment.handover import read_handover
from agent.enrolment.identity import read_identity
from agent.state.ledger_file import read_ledger
from sdk.accuracy.replay.golden import read_inputs, read_tensors
from sdk.accuracy.replay.verdict import Answers
from sdk.bench.results import BenchOutcome, BenchRequest
from sdk.bundle.archive import open_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import decode_manifest
from sdk.bundle.seal import decode_seal
from sdk.errors import BundleError, EdgeError, InputError
from sdk.ipc.messages import FromApp, ToApp
from sdk.protocol import messages, presence, records, wire
from sdk.protocol.sealing import unseal
from sdk.protocol.trust import Trust
from sdk.setup.device_config import parse_config, read_config
from sdk.store.reader import Store
from sdk.transfer import codec
from tests.bundles import X
from tests.formats import (
    FIRST,
    NEWER,
    as_json,
    check_document,
    check_message,
    first_name,
    lost,
    through_file,
    with_added_fields,
)

KINDS = {
    first_name(each): each
    for module in (messages, presence, records)
    for each in vars(module).values()
    if isinstance(each, type)
}
# The hub's are the host's to test.
MESSAGES = sorted(path.stem for path in FIRST.glob("messages/*.json") if path.stem[:3] != "Hub")


@pytest.fixture(scope="module")
def config():
    return read_config(FIRST / "agent.toml")


@pytest.fixture(scope="module")
def trust(config):
    pinned = Trust.pinned(config.fleet, config.root_key)
    return pinned.updated(read_ledger(Store(FIRST / "store")).keys, pytest.fail)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    return Store(shutil.copytree(FIRST / "store", tmp_path / "store"))


def message(name, trust):
    data = (FIRST / f"messages/{name}.json").read_bytes()
    return wire.verify(data, KINDS[name], trust.deploy_keys, trust.fleet, "cam-1")


def test_the_bundle_verifies_and_runs(trust, tmp_path):
    with open_bundle(FIRST / "scaler.edge") as bundle:
        bundle.seal.verify(bundle.version, trust.fleet, trust.deploy_keys)
        [golden] = read_tensors(bundle.extract(bundle.manifest.golden.outputs, tmp_path))
    assert golden["y"].tolist() == (3 * X).tolist()
    assert sdk.load(FIRST / "scaler.edge").infer(X).tolist() == (3 * X).tolist()


def test_the_manifest_and_the_seal():
    with zipfile.ZipFile(FIRST / "scaler.edge") as archive:
        check_document(archive.read("manifest.json"), decode_manifest, BundleError)
        check_document(archive.read("seal.json"), partial(decode_seal, subject="It"), BundleError)


def test_the_store_serves_its_model_and_the_one_before(store):
    assert sdk.load("scaler", follow=False).infer(X).tolist() == (3 * X).tolist()
    variant = store.manifest(store.pointer("scaler").active.version).variant("onnx-fp32")
    store.blobs.path(variant.file).write_bytes(b"damaged")
    assert sdk.load("scaler", follow=False).infer(X).tolist() == (2 * X).tolist()


def test_a_stored_guard_and_replay_still_work(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    store = Store(shutil.copytree(FIRST.with_name("guarded"), tmp_path / "store"))
    model = sdk.load("tripler", follow=False)
    assert model.infer(X / 4) == pytest.approx(3 * X / 4, abs=0.1)
    assert model.infer(100 * X).tolist() == (300 * X).tolist()
    assert (model.variant, model.unchecked_calls) == ("onnx-int8", 1)

    manifest = store.manifest(store.pointer("tripler").active.version)
    recipe, answers = map(store.blobs.path, manifest.golden.replayed_blobs)
    for factor, passes in ((3, True), (3.3, False)):
        found = ({"y": factor * feeds["x"]} for feeds in read_inputs(recipe))
        verdict = Answers.read(answers).judge(found, manifest.variant("onnx-int8"))
        assert (verdict.reason is None) == passes


def test_the_pointer_and_that_a_newer_one_is_not_taken_for_damaged(store):
    path = store.pointer_path("scaler")
    read = through_file(path, lambda: store.pointer("scaler"))
    check_document(path.read_bytes(), read, BundleError)
    for use in (store.refuse_if_newer, lambda: sdk.load("scaler")):
        with pytest.raises(BundleError, match="Upgrade edgeship"):
            use()
    path.write_bytes(b"damaged")
    store.spare_path("scaler").write_bytes(b"damaged")
    store.refuse_if_newer()


def test_the_ledger(store):
    path = store.agent / "ledger.json"
    read = through_file(path, lambda: read_ledger(store))
    assert check_document(path.read_bytes(), read, BundleError).pending() == []


def test_a_bundle_that_was_handed_to_the_agent(store):
    path = store.agent / "t1.load"
    read = through_file(path, lambda: read_handover(path))
    handover = check_document(path.read_bytes(), read, BundleError)
    assert handover.entry.version == store.pointer("scaler").active.version


def test_a_clones_identity(tmp_path, config):
    path = tmp_path / "identity.json"
    read = through_file(path, lambda: read_identity(path))
    identity = check_document((FIRST / "identity.json").read_bytes(), read, EdgeError)
    assert identity.applied_to(read_config(FIRST / "image.toml")).device_key == config.device_key


def test_the_agents_config(config):
    assert (config.name, config.http, config.broker.keepalive) == ("cam-1", "127.0.0.1:8000", 60)
    text = (FIRST / "agent.toml").read_text()
    with pytest.raises(InputError, match=rf"format {NEWER}.*Upgrade edgeship"):
        parse_config(text.replace("format = 1", f"format = {NEWER}\nlater = 1"), "agent.toml")
    with pytest.raises(InputError, match=r"no setting 'later'.*upgrade"):
        parse_config(f"later = 1\n{text}", "agent.toml")


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message(name, trust):
    check_message(KINDS[name], trust)


def test_what_messages_carry_inside(config, trust):
    source = message("Entry", trust).source
    assert unseal(source.sealed_key, config.device_key) == b"reader:throwaway"
    body = message("Reply", trust).body
    assert lost(body, as_json(msgspec.convert(body, messages.Hello))) == []
    piece = wire.Piece.decode((FIRST / "messages/piece").read_bytes())
    assert piece == (message("Entry", trust).catalog.sha256, 258, b"data")


@pytest.mark.parametrize("kind", [BenchRequest, BenchOutcome])
def test_a_benchmarks_order_and_outcome(kind):
    written = json.loads((FIRST / f"bench/{first_name(kind)}.json").read_bytes())
    value = msgspec.convert(written, kind)
    assert lost(written, as_json(value)) == []
    assert msgspec.convert(with_added_fields(written, value), kind) == value


def test_every_parcel_decodes_to_its_file(store, trust, tmp_path):
    parcels = message("Catalog", trust).parcels
    folder = FIRST / "home/versions" / message("Entry", trust).version / "parcels"
    assert any(parcel.base for parcel in parcels)
    for parcel in parcels:
        base = parcel.base and store.blobs.path(parcel.base)
        codec.decode(folder / parcel.data.sha256, tmp_path / "out", parcel.file.size, base)
        assert Blob.of_file(tmp_path / "out") == parcel.file


@pytest.mark.parametrize("path", sorted(FIRST.glob("socket/*")), ids=lambda path: path.stem)
def test_a_message_on_the_socket(path):
    written = json.loads(path.read_bytes())
    read = partial(msgspec.json.decode, type=Union[FromApp, ToApp])
    value = read(path.read_bytes())
    assert lost(written, as_json(value)) == []
    assert read(json.dumps(with_added_fields(written, value))) == value
