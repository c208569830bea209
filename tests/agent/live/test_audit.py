"""The audit's decisions, driven fast: its evidence, its budget, and what a demotion leaves."""

import math
import random
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace

from agent.live.audit.auditor import Auditor, Surroundings
from agent.live.audit.budget import ADVANCE_SECONDS, Budget
from agent.live.audit.evidence import Evidence, Loss, OutputLoss
from agent.live.audit.progress import save_progress
from agent.live.audit.repeats import is_repeat, sketch
from agent.live.audit.replay import replay
from agent.live.audit.trial import Trial
from agent.live.evaluator import Evaluator, Outcome
from agent.state.demotions import Demotion, add_demotion
from agent.state.store_writer import StoreWriter
from sdk.app.metering.sampler import Pace
from sdk.bundle.blob import Blob
from sdk.bundle.guard import CheckedRange, Fallback
from sdk.bundle.manifest import decode_manifest, encode_manifest
from sdk.ipc.messages import Sampled, Subject
from sdk.metrics import BUCKETS_PER_DOUBLING
from sdk.mqtt.mailbox import Mailbox
from sdk.store.race_results import Candidate, Race
from tests.audited import make_audited
from tests.lossy import FALLBACK, install_clipping


def calls_to_proof(evidence, chance_of_loss, most, luck):
    """Look after every call. A call loses all or nothing, which is the hardest to tell."""
    for call in range(1, most + 1):
        evidence.add([OutputLoss("y", Loss(1, luck.random() < chance_of_loss))])
        if evidence.proof():
            return call
    return None


def test_a_variant_at_its_limit_is_never_demoted():
    luck = random.Random(0)
    assert not any(calls_to_proof(Evidence({"y": 1}), 0.01, 2000, luck) for _ in range(25))


def test_a_degraded_variant_is_caught_within_500_calls_even_after_a_long_good_run():
    luck = random.Random(0)
    assert all(calls_to_proof(Evidence({"y": 1}), 0.08, 500, luck) for _ in range(50))
    evidence = Evidence({"y": 1})
    assert not calls_to_proof(evidence, 0.003, 30_000, luck)
    assert calls_to_proof(evidence, 0.15, 500, luck)


def test_a_loss_just_beyond_the_limit_is_proven_in_the_end():
    assert calls_to_proof(Evidence({"y": 1}), 0.015, 40_000, random.Random(0))
    evidence = Evidence({"y": 1})
    for _ in range(200):
        evidence.add([OutputLoss("y", Loss(1, 0.013))])
    assert evidence.proof().loss == pytest.approx(1.3)


def test_saved_evidence_names_no_class_that_few_calls_had():
    evidence = Evidence({"y": 1})
    for number in (*[3] * 30, 7):
        evidence.add([OutputLoss("y", Loss(1, 1), {number: Loss(1, 1)})])
    assert [each[:2] for each in evidence.saved().classes] == [("y", 3)]


def test_a_few_hard_inputs_prove_nothing():
    evidence, luck = Evidence({"y": 1}), random.Random(0)
    assert not calls_to_proof(evidence, 1, 6, luck)
    assert not calls_to_proof(evidence, 0, 100, luck)


def test_a_mean_does_not_hide_a_ruined_class():
    evidence = Evidence({"y": 1})
    for call in range(3000):
        loss = Loss(1, call % 100 == 7)
        evidence.add([OutputLoss("y", loss, {call % 100: loss})])
    assert evidence.proof()[:3] == ("y", 7, 100)


def are_alike(first, second, ranges=()):
    return is_repeat(*sketch({"x": second}, ranges), [sketch({"x": first}, ranges)[0].tobytes()])


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_still_scene_is_a_repeat_until_something_in_it_moves(axes):
    luck = np.random.default_rng(0)
    scene = luck.uniform(50, 200, (1, 3, 8, 8)).repeat(30, 2).repeat(30, 3)
    noisy = np.roll(scene, 1, axis=3) * 1.02 + luck.normal(0, 8, scene.shape)
    visited = scene.copy()
    visited[..., 100:140, 60:80] = 0
    scene, noisy, visited = (it.transpose(axes).astype(np.uint8) for it in (scene, noisy, visited))
    assert are_alike(scene, noisy)
    assert not are_alike(scene, visited)


def test_a_large_column_does_not_hide_the_others():
    ranges = [CheckedRange("x", (), (9e4, 0, 0), (11e4, 40, 1))]
    row = np.float32([[101_325, 20, 0.1]])
    assert are_alike(row, row * 1.0001, ranges)
    assert not are_alike(row, np.float32([[101_325, 20, 0.9]]), ranges)


@pytest.mark.parametrize("calls_a_second", [1, 30])
def test_the_audit_takes_at_most_2_percent_with_its_starts(calls_a_second):
    raced = {"provider": "cpu", "threads": 2, "p50_ms": 40, "cpu_ms": 20}
    budget = Budget(Candidate(variant="onnx-int8", verdict="selected", **raced))
    # Both the race and the calls have waited for a core, which earns nothing.
    latencies = {int(BUCKETS_PER_DOUBLING * math.log2(20_000)): calls_a_second}
    seconds, spent, replayed, used_at = 30_000, 0, 0, -math.inf
    for now in range(seconds):
        budget.earn(latencies)
        running = now - used_at < 20
        if budget.affords(0, running=running):
            cost = 0.08 + 1.5 * (not running)
            budget.spend(cost, 1, 0.08, started=not running)
            spent, replayed, used_at = spent + cost, replayed + 1, now
    assert ADVANCE_SECONDS < spent <= 0.02 * seconds * calls_a_second * 0.02
    assert replayed * 0.08 > spent / 3


@pytest.mark.parametrize(
    ("calls_a_second", "cost", "least", "most"),
    [(30, 0.001, 200, 250), (30, 0.005, 10, 17), (100, 0.005, 30, 59), (1, 0.005, 10, 13)],
)
def test_a_dear_copy_stays_out_of_the_p99_and_slow_callers_are_still_sampled(
    calls_a_second, cost, least, most
):
    pace, sampled = Pace(), 0
    pace.rate = 4
    for _ in range(120):
        for _ in range(pace.due(0.5, calls_a_second / 2)):
            pace.spend(cost, call_seconds=0.03)
            sampled += 1
    assert least <= sampled <= most


@pytest.fixture
def store(tmp_path):
    return StoreWriter(tmp_path)


def on_edge_tpu(store, **policy):
    version = install_clipping(store, 2)
    active = store.pointer("scaler").active
    [int8] = (each for each in active.race.candidates if each.variant == "onnx-int8")
    race = Race((replace(int8, provider="edgetpu", verdict="selected", reason=None),))
    store.switch("scaler", replace(active, race=race, **policy))
    return Demotion(version, "onnx-int8", "it lost", Fallback(FALLBACK, "onnxruntime"))


def test_leaving_an_accelerator_is_said_and_outlasts_a_removal_and_a_damaged_record(store):
    store.demote("scaler", on_edge_tpu(store))
    race = store.pointer("scaler").active.race
    assert (race.selected.variant, race.selected.provider) == (FALLBACK, "cpu")
    assert race.accelerator_unused == "edgetpu: the audit demoted onnx-int8"
    store.remove("scaler")
    (store.agent / "demotions.json").write_bytes(b"")
    on_edge_tpu(store)
    assert store.pointer("scaler").active.race == race


def findings_on_a_call(store, version):
    noted = {}
    agent = Surroundings(tuple, None, lambda subject, **fields: noted.update(fields))
    assert not Auditor(store, Evaluator(Mailbox(), 60), agent).rate(Subject("scaler", version), 0)
    assert noted["announce"]
    return noted["audit"]


def test_a_required_accelerator_is_not_left_and_that_is_said(store):
    demotion = on_edge_tpu(store, require="edgetpu")
    store.demote("scaler", demotion)
    assert store.pointer("scaler").active.race.selected.provider == "edgetpu"
    assert findings_on_a_call(store, demotion.version).undemoted == (
        "it lost. It still serves, because nothing else can run on edgetpu, which --require demands"
    )
    on_edge_tpu(store)
    assert store.pointer("scaler").active.race.selected.provider == "cpu"


def test_a_call_before_the_runtimes_are_probed_waits_for_them(store):
    subject, noted = Subject("scaler", install_clipping(store, 2)), {}
    agent = Surroundings(tuple, None, lambda subject, **fields: noted.update(fields))
    assert not Auditor(store, Evaluator(Mailbox(), 60), agent).rate(subject, 0)
    assert not noted


def test_a_demotion_that_a_power_cut_interrupted_is_finished(store):
    demotion = on_edge_tpu(store)
    add_demotion(store, demotion)
    assert findings_on_a_call(store, demotion.version) is None
    assert store.pointer("scaler").active.race.demoted == {"onnx-int8": "it lost"}


class Call(NamedTuple):
    about: Sampled
    feeds: dict
    outputs: dict
    size: int = 0


class InThisProcess(Evaluator):
    def submit(self, task):
        task.done(Outcome(replay(*task.arguments), cpu_seconds=0.01))

    def is_running(self, process):
        return True


def trial_of(store, change=lambda manifest: manifest):
    store.create()
    data = encode_manifest(change(decode_manifest(make_audited(store.blobs.folder, 2))))
    store.put_manifest(data)
    subject = Subject("scaler", Blob.of_bytes(data).sha256)
    winner = Candidate(
        variant="onnx-int8", runtime="onnxruntime", provider="cpu", verdict="selected"
    )
    evaluator, ignore = InThisProcess(Mailbox(), 60), lambda *_: None
    trial = Trial(store, evaluator, subject, winner, decode_manifest(data), ignore, ignore)
    trial.reference = Fallback(FALLBACK, "onnxruntime")
    return trial


def answer_wrongly(trial, x, now):
    x = np.float32([x])
    trial.take(Call(Sampled(trial.subject, "call", "onnx-int8"), {"x": x}, {"y": -x}), now)
    trial.replay_if_due(now)


def test_a_still_scene_that_is_answered_wrongly_demotes_after_days_and_not_in_a_night(store):
    trial, hours = trial_of(store), 0
    while not trial.evidence.proof() and hours < 100:
        hours += 0.5
        answer_wrongly(trial, [20, 50, 90, 30], hours * 3600)
    assert 48 < hours < 72


def test_evidence_and_budget_outlast_a_restart_and_a_damaged_file_starts_afresh(store):
    for _ in range(4):
        trial = trial_of(store)
        assert not trial.evidence.proof()
        for place in range(6):
            answer_wrongly(trial, [20 + 10 * place] * 3 + [10 * place + 21], 0)
        save_progress(store, [trial.progress()])
    resumed = trial_of(store)
    assert resumed.evidence.proof()
    assert resumed.budget.saved().credit < ADVANCE_SECONDS - 0.24
    (store.agent / "audits.json").write_bytes(b"")
    assert trial_of(store).evidence.calls == 0


def test_a_classifier_that_the_last_release_built_is_audited(store):
    def earlier(manifest):
        variants = (
            replace(it, guard=None, accuracy=replace(it.accuracy, measure="accuracy_drop", limit=1))
            for it in manifest.variants
        )
        return replace(manifest, readings=(), variants=tuple(variants))

    trial = trial_of(store, earlier)
    for place in range(20):
        answer_wrongly(trial, np.float32([20, 50, 90, 30]) + 100 * place, 0)
    assert trial.evidence.proof()[2:] == (pytest.approx(100, abs=1), 10)
