"""The way of a sample from an app to a task, with the real socket and real child processes."""

import os
import pickle
import signal
import socket
import time

import msgspec
import numpy as np
import psutil
import pytest

import sdk
from agent.live.evaluator import Evaluated, Evaluator, Process, Task
from agent.live.samples import Sample
from agent.live.uses import Use, Uses
from agent.serving.listener import Listener
from agent.state.store_writer import StoreWriter
from sdk.base.process import Child
from sdk.ipc.channel import receive
from sdk.ipc.memory import read_sample, send_sample
from sdk.ipc.messages import Sampled, Subject, Tally
from sdk.mqtt.mailbox import Mailbox
from tests.bundles import X, install
from tests.processes import eventually

HERE = "tests.agent.live.test_evaluator"
RISKY = Process("risky", idle_seconds=0, yields=False)


def read(call):
    return call.about.variant, call.feeds["x"].tolist(), call.outputs["y"].tolist()


def misbehave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "hang":
        time.sleep(60)
    elif how == "raise":
        raise ValueError("a live input")
    return os.getpid()


class Reader(Use):
    def __init__(self, evaluator):
        self.evaluator, self.outcomes = evaluator, []

    def rate(self, subject, now):
        return 8

    def take(self, sample, now):
        self.evaluator.submit(Task(f"{HERE}:read", (sample,), self.outcomes.append))


@pytest.fixture
def mailbox():
    return Mailbox()


@pytest.fixture
def evaluator(mailbox):
    made = Evaluator(mailbox, call_limit=60)
    yield made
    made.stop()


@pytest.mark.parametrize("shared", [False, True])
def test_a_task_gets_what_the_model_saw_though_the_app_reuses_its_buffers(
    tmp_path, monkeypatch, mailbox, evaluator, shared
):
    install(tmp_path, 2)
    monkeypatch.setenv("EDGE_STORE", str(tmp_path))
    reader = Reader(evaluator)
    uses = Uses(evaluator, [reader])
    handlers = {Tally: uses.count, Sample: uses.take, Evaluated: uses.finish}
    listener = Listener(StoreWriter(tmp_path), mailbox, dict, 60, rates=uses.rates)
    listener.start()
    try:
        model, buffer = sdk.load("scaler", shared=shared), X.copy()

        def call_and_listen():
            for number in range(1, 100):
                buffer[:] = number
                model.infer(buffer)[:] = buffer[:] = -1
            while (event := mailbox.get(0)) is not None:
                handlers[type(event)](event)
            return len(reader.outcomes) >= 3

        eventually(call_and_listen)
    finally:
        listener.stop()
    for variant, seen, answer in (outcome.value for outcome in reader.outcomes):
        assert variant == "onnx-fp32"
        assert np.min(seen) > 0
        assert (np.array(seen) * 2 == answer).all()


def test_a_task_that_fails_crashes_or_hangs_costs_only_itself(mailbox, evaluator):
    def outcome(how, process=RISKY, timeout=None):
        assert evaluator.submit(Task(f"{HERE}:misbehave", (how,), print, process, timeout))
        return mailbox.get(60).outcome

    bystander = outcome("answer", Process("other")).value
    assert outcome("raise")[:2] == (None, "failed")
    assert outcome("hang", timeout=0.2).error == "hung"
    assert outcome("crash").error == "crashed"
    last = outcome("answer")
    assert last.cpu_seconds > 0
    assert outcome("answer", Process("other")).value == bystander

    eventually(lambda: evaluator.tick() or not psutil.pid_exists(last.value))
    assert psutil.pid_exists(bystander)


def test_a_sample_holds_tensors_of_every_kind_even_under_one_name():
    feeds = {"x": np.array(["é", ""], object), "none": np.zeros((0, 3)), "flag": np.array(True)}
    outputs = {"x": np.arange(6, dtype=np.float16).reshape(2, 3).T}
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        send_sample(ours, Sampled(Subject("m", "0" * 64), "call"), feeds, outputs)
        got = read_sample(*receive(theirs, msgspec.json.Decoder(Sampled)))
    np.testing.assert_equal(got, (feeds, outputs))


def test_a_task_yields_to_every_app_only_while_that_will_not_starve_it():
    work = pickle.dumps(("os:sched_getscheduler", (0,)))
    with Child() as child:
        policies = [
            child.call("agent.live.worker:carry_out", work, yields, timeout=60)[0]
            for yields in (False, True, False)
        ]
    assert policies == [os.SCHED_OTHER, os.SCHED_IDLE, os.SCHED_OTHER]
