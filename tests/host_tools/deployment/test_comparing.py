"""A deployment is compared with the running version: real builds, a broker, simulated devices."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

import host_tools
from host_tools.cli.app import run
from host_tools.deployment.comparing.verdict import (
    LabelledAccuracy,
    VersionComparison,
    reason_to_stop,
)
from sdk.accuracy.drops import paired_drop
from sdk.errors import InputError
from tests.blob_servers import WebStore
from tests.bundles import scaler
from tests.host_tools.builder.models import normal, save
from tests.processes import Hub
from tests.system.ci_job import become_ci_job
from tests.system.rig import Rig

X, W = normal(200, 8), normal(8, 4, seed=1)
TUNED, SHIFTED = W + normal(8, 4, seed=2) / 20, np.roll(W, 1, axis=1)
UNLABELLED, LABELLED = {"x": X}, {"x": X, "labels": (X @ W).argmax(axis=1)}
SCORES = "g (float[N,8] x) => (float[N,C] y) { z = MatMul(x, w)\n y = Softmax(z) }"


@pytest.fixture
def rig(tmp_path, shared_worker, monkeypatch):
    lend = "host_tools.deployment.comparing.comparer.BuildWorker"
    monkeypatch.setattr(lend, lambda: nullcontext(shared_worker))
    with Rig(tmp_path) as started:
        started.devices = started.simulate(2, target="rpi")
        yield started


def compared(model, **options):
    """Deploy, and give the comparisons whether or not they stopped it."""
    if "devices" not in options:
        options["target"] = "rpi"
    try:
        result = host_tools.deploy(model, confirm=True, allow_interface_change=True, **options)
    except host_tools.ComparisonError as error:
        assert any(each.stop for each in error.comparisons)
        return error.comparisons
    assert result.succeeded, result.devices
    assert not any(each.stop for each in result.shipment.comparisons)
    return result.shipment.comparisons


def built(rig, w, samples=LABELLED, text=SCORES, **options):
    model = save(rig.folder / "m.onnx", text.replace(",C]", f",{w.shape[-1]}]"), w=w)
    return compared(model, samples=samples, variants=["onnx-fp32"], **options)


def test_a_wrong_retrain_stops_and_an_ordinary_one_and_a_rollback_go_through(rig):
    assert built(rig, W) == built(rig, W) == ()
    (tuned,) = built(rig, TUNED)
    changed = int(((X @ TUNED).argmax(axis=1) != LABELLED["labels"]).sum())
    assert (tuned.stop, tuned.changed, tuned.decisions) == (None, changed, 200) and changed
    assert (tuned.accuracy.running, tuned.accuracy.new) == (100, 100 - changed / 2)

    running = rig.devices.versions("m")
    assert "plainly worse" in built(rig, SHIFTED, max_change=99.9)[0].stop
    assert "more than 50% of the answers" in built(rig, SHIFTED, UNLABELLED)[0].stop
    assert rig.devices.versions("m") == running

    assert built(rig, SHIFTED, max_change=100)[0].change > 90
    (back,) = built(rig, TUNED, max_change=1)
    assert (back.stop, rig.devices.versions("m")) == (None, running)
    assert "previous version" in str(back)


def test_the_fix_for_a_broken_version_goes_through(rig):
    built(rig, SHIFTED, None)
    assert built(rig, W, max_change=50)[0].stop
    (fix,) = built(rig, W)
    assert (fix.stop, fix.change, fix.accuracy.running, fix.accuracy.new) == (None, 100, 0, 100)


def scores(rig):
    """Samples for the bundles of `y = x * factor`, which record no readings."""
    x = 5 * normal(100, 4)
    np.savez(rig.folder / "samples.npz", x=x, labels=x.argmax(axis=1))
    return rig.folder / "samples.npz"


def test_each_running_version_is_compared_even_if_its_device_is_offline(rig, capsys):
    first, second = rig.devices.names
    compared(rig.bundle(2, target="rpi"), devices=[first])
    compared(rig.bundle(-2, target="rpi"), devices=[second])
    rig.devices.stop([first])
    command = ["deploy", str(rig.bundle(-2.2, target="rpi")), "--yes", "--min-active", "1"]

    assert run([*command, "--samples", str(scores(rig)), "--json"]) == 1
    out, err = capsys.readouterr()
    found = {each["devices"][0]: each["change"] for each in json.loads(out)["comparisons"]}
    assert found == {first: 100, second: 0}
    assert "Nothing was sent" in err and "from 100.0% to 0.0%" in err and "--max-change 100" in err

    assert run([*command, "--samples", str(rig.folder / "missing.npz")]) == 2
    assert run([*command, "--max-change", "101"]) == 2
    assert run([*command, "--timeout", "20"]) == 0
    assert capsys.readouterr().out.count("there are no samples") == 2


@pytest.mark.parametrize("keeper", ["hub", "blobs", None])
def test_a_ci_job_fetches_the_running_version_or_says_that_it_cannot(rig, monkeypatch, keeper):
    if keeper == "hub":
        hub = rig.enter_context(Hub(rig.folder))
    elif keeper == "blobs":
        host_tools.init(blobs=rig.enter_context(WebStore()).url)
    # The file takes several requests, and the variant beside it is not needed.
    padding = np.random.default_rng(0).bytes(700_000)
    files = {"onnx-fp32": scaler(2, padding=padding), "onnx-int8": scaler(2, padding=padding * 2)}
    compared(rig.bundle(2, target="rpi", variants=files))
    wrong = rig.bundle(-2, target="rpi")
    become_ci_job(rig, monkeypatch)
    if keeper == "hub":
        (record,) = hub.data.glob("versions/*/parcels")
        sizes = sorted((path.stat().st_size, path) for path in record.iterdir())
        sizes[-1][1].unlink()
    (found,) = compared(wrong, samples=scores(rig))
    if keeper is None:
        assert "no hub or blob store" in found.not_compared and not found.stop
        return
    assert found.change == 100 and found.stop
    if keeper == "hub":
        shutil.rmtree(record)
        assert "The hub does not have" in compared(wrong, samples=scores(rig))[0].not_compared


def test_a_version_that_this_computer_cannot_run_is_not_compared(rig):
    compared(rig.bundle(2, target="rpi", variants={"onnx-fp32": b"not a model"}))
    (found,) = compared(rig.bundle(3, target="rpi"), samples=scores(rig))
    assert "cannot run that version" in found.not_compared


@pytest.mark.full
def test_classes_may_be_reordered_and_added_along_with_their_names(rig):
    built(rig, W, class_names=list("abcd"))
    moved = np.hstack([np.zeros((8, 1), np.float32), 9 * W[:, ::-1]])
    labels = np.array(list("abcd"))[LABELLED["labels"]]
    assert built(rig, W, UNLABELLED, class_names=list("bcda"))[0].stop
    (found,) = built(rig, moved, {"x": X, "labels": labels}, class_names=list("edcba"))
    won_by_the_new_class = int(((X @ W).max(axis=1) < 0).sum())
    assert (found.changed, found.accuracy.running) == (won_by_the_new_class, 100)


@pytest.mark.full
def test_each_version_prepares_the_pictures_in_its_own_way(rig):
    text = """g (float[N,1,S,S] x) => (float[N,4] y) {
        a = AveragePool <kernel_shape = [K,K], strides = [K,K]> (x)
        b = Flatten(a)
        c = MatMul(b, w)
        y = Softmax(c)
    }"""
    small, large = (text.replace("S,S", f"{n},{n}").replace("K", str(n // 2)) for n in (8, 16))
    squares = np.random.default_rng(0).integers(0, 256, (60, 2, 2), np.uint8)
    pictures = {"x": squares.repeat(16, axis=1).repeat(16, axis=2)}
    w = 9 * np.eye(4, dtype=np.float32)
    built(rig, w, pictures, small, fit="stretch", scale=1 / 255)
    (found,) = built(rig, w / 255, pictures, large, fit="stretch", scale=1)
    assert found.decisions == 60 and found.change < 5
    prepared = {"x": pictures["x"][:, None, ::2, ::2].astype(np.float32) / 255}
    (found,) = built(rig, w, prepared, large, fit="stretch", scale=1 / 255)
    assert "prepared already" in found.not_compared


@pytest.mark.full
def test_a_changed_interface_is_compared_as_far_as_it_can_be(rig):
    embedding = "g (float[N,8] x) => (float[N,C] y) { y = MatMul(x, w) }"
    renamed = embedding.replace("x", "input").replace("y", "output")
    w, samples = normal(8, 64) / 9, {"input": X}
    built(rig, w, UNLABELLED, embedding)
    assert built(rig, w[:, ::-1], samples, renamed)[0].stop
    assert built(rig, w + normal(8, 64, seed=3) / 50, samples, renamed)[0].change == 0
    assert "do not correspond" in built(rig, w[:, :48], samples, renamed)[0].not_compared
    other = renamed.replace("N,8", "N,6")
    assert "do not fit" in built(rig, w[:6], {"input": X[:, :6]}, other)[0].not_compared


@pytest.mark.full
@pytest.mark.parametrize(
    "ending",
    [
        "(int64[N] y) { z = MatMul(x, w)\n y = ArgMax <axis = 1, keepdims = 0> (z) }",
        "(float[N,2] s, int64[N,2] y) { z = MatMul(x, w)\n"
        " k = Constant <value = int64[1] {2}> ()\n s, y = TopK(z, k) }",
    ],
)
def test_a_model_that_picks_its_class_itself(rig, ending):
    text = f"g (float[N,8] x) => {ending}"
    built(rig, W, text=text)
    (found,) = built(rig, SHIFTED, text=text)
    assert (found.output, found.changed, found.accuracy.running) == ("y", 200, 100)


@pytest.mark.full
def test_quantities_that_look_like_logits_may_not_change_their_unit(rig):
    text = "g (float[N,8] x) => (float[N,C] y) { y = MatMul(x, w) }"
    built(rig, W, UNLABELLED, text)
    assert built(rig, 10 * W, UNLABELLED, text)[0].stop
    (found,) = built(rig, TUNED, UNLABELLED, text)
    assert found.classes and not found.stop


@pytest.mark.full
def test_a_metric_scores_both_versions(rig):
    def metric(outputs, labels):
        return np.mean(
            [each["y"].argmax() == label for each, label in zip(outputs, labels, strict=True)]
        )

    built(rig, W, metric=metric)
    (found,) = built(rig, SHIFTED, metric=metric)
    assert (found.accuracy.measure, found.accuracy.running, found.accuracy.new) == (
        "metric",
        100,
        0,
    )


@pytest.mark.full
def test_each_version_runs_on_its_own_state(rig):
    text = """g (float[1,8] x, float[1,8] state) => (float[1,8] y, float[1,8] state_out) {
        y = Add(x, state)
        state_out = Mul(y, w)
    }"""
    keeps, steps = np.full(8, 0.9, np.float32), {"x": X[:, None]}
    built(rig, keeps, steps, text)
    # A single step from the same state would give the same `y`.
    assert built(rig, -keeps, steps, text)[0].stop
    assert built(rig, keeps - np.float32(0.01), steps, text)[0].change < 15


@pytest.mark.full
def test_one_bad_stretch_of_a_sequence_is_not_plainly_worse(rig):
    text = """g (float[1,8] x, float[1,8] state) => (float[1,4] y, float[1,8] state_out) {
        z = MatMul(x, w)
        y = Softmax(z)
        state_out = Add(x, state)
    }"""
    x = X.copy()
    x[:, 0] = 50 * (np.arange(len(x)) < 20)
    blind, misled = W.copy(), W.copy()
    blind[0], misled[0] = 0, [1, 0, 0, 0]
    steps = {"x": x[:, None], "labels": (x @ blind).argmax(axis=1)}
    built(rig, blind, steps, text)
    (found,) = built(rig, misled, steps, text)
    assert found.accuracy.new < 95
    assert found.stop is None
    assert built(rig, np.roll(blind, 1, axis=1), steps, text)[0].accuracy.is_plainly_worse


@pytest.mark.full
def test_samples_may_hold_a_number_that_the_export_fixed(rig):
    import torch

    class Pooled(torch.nn.Module):
        def __init__(self, w):
            super().__init__()
            self.register_buffer("w", torch.tensor(w[:4]))

        def forward(self, x, size: int):
            return (torch.max_pool1d(x.unsqueeze(1), [size]).flatten(1) @ self.w).softmax(1)

    np.savez(rig.folder / "samples.npz", x=X, size=2)
    options = {"samples": rig.folder / "samples.npz", "shapes": {"x": (1, 8)}}
    for w in (W, SHIFTED):
        torch.jit.script(Pooled(w)).save(rig.folder / "m.pt")
        found = compared(rig.folder / "m.pt", variants=["onnx-fp32"], **options)
    assert (found[0].not_compared, found[0].change) == (None, 100)


@pytest.mark.full
def test_only_the_changed_members_of_a_release_are_compared(rig):
    folder, text = rig.folder / "pair", SCORES.replace("C]", "4]")
    folder.mkdir()
    np.savez(folder / "samples.npz", **LABELLED)
    member = '[models.{0}]\nmodel = "{0}.onnx"\nsamples = "samples.npz"\nvariants = ["onnx-fp32"]\n'
    (folder / "edge.toml").write_text('name = "pair"\n' + "".join(map(member.format, "ab")))
    for name in "ab":
        save(folder / f"{name}.onnx", text, w=W)
    compared(folder)
    save(folder / "b.onnx", text, w=SHIFTED)
    (found,) = compared(folder)
    assert (found.model, found.change) == ("pair/b", 100)
    bundle = host_tools.build(folder, rig.folder / "pair.edge", target="rpi").path
    with pytest.raises(InputError, match="can be for only one"):
        compared(bundle, samples=LABELLED)
    (found,) = compared(bundle, samples=folder / "edge.toml")
    assert (found.model, found.change, found.accuracy.new) == ("pair/b", 100, 0)


@pytest.mark.parametrize(
    ("samples", "lost", "gained", "stops"),
    [(2000, 90, 60, False), (100_000, 1500, 0, False), (20, 2, 0, False), (300, 40, 10, True)],
)
def test_plainly_worse_takes_both_evidence_and_a_margin(samples, lost, gained, stops):
    places = np.arange(samples)
    was_right, is_right = places < samples - gained, places >= lost
    accuracy = LabelledAccuracy("accuracy", 0, 0, paired_drop(was_right, is_right).interval)
    figures = {"decisions": samples, "changed": lost + gained, "change": 1, "accuracy": accuracy}
    found = VersionComparison(model="m", running="0", devices=("cam",), **figures)
    assert bool(reason_to_stop(found, None)) == stops
