"""Live figures and rollbacks, with a real agent behind Mosquitto."""

import signal

import numpy as np

import sdk
from tests.bundles import X
from tests.processes import eventually
from tests.serving import (
    NEGATIVE,
    error_on_large,
    figures,
    nan_on_negatives,
    run_app,
    serving,
)
from tests.system.rig import deploy, factor_served, model_status
from tests.tools import edge


def rolled_back():
    return eventually(lambda: (found := model_status()).state == "rolled_back" and found)


def test_nan_on_live_inputs_is_rolled_back_and_stays_back(rig, agent):
    deploy(rig.bundle(2))
    good, model = model_status().version, sdk.load("scaler")
    bad = rig.bundle(3, variants=nan_on_negatives(3))
    assert deploy(bad).state == "active"
    eventually(lambda: model.version != good)
    assert np.isnan(model.infer(NEGATIVE)).all()

    eventually(lambda: (model.infer(NEGATIVE) == NEGATIVE * 2).all())
    status = rolled_back()
    assert f"rolled back to {good}. It gave NaN" in status.reason
    assert (status.version, status.previous_version) == (good, None)

    agent.kill()
    agent.start().wait_until_connected(times=2)  # The broker repeats the entry.
    assert status.reason[:30] in " ".join(edge("status").stdout.split())
    assert (model_status().state, factor_served()) == ("rolled_back", 2)
    assert deploy(bad).state == "active"
    assert (factor_served(), model_status().previous_version) == (3, good)


def test_inputs_that_the_previous_version_refuses_too_never_count(rig, agent):
    deploy(rig.bundle(2, variants=error_on_large(2)))
    deploy(rig.bundle(3, variants=error_on_large(3)))
    app = run_app(
        """
model = sdk.load("scaler")
for _ in range(5):
    assert isinstance(attempt(model, LARGE), sdk.InferenceError)
    assert isinstance(attempt(model, X[0]), sdk.InputError)
    model.infer(X)
eventually(lambda: workers(int(sys.argv[1])))  # The inputs are replayed.
""",
        str(agent.process.pid),
    )
    assert app.returncode == 0, app.stderr
    eventually(lambda: figures(agent.store).calls == 10)
    status = model_status()
    assert (status.state, status.figures.health) == ("active", "probation")
    assert (status.figures.errors, status.figures.refused, status.figures.nans) == (5, 5, 0)
    assert 0 < status.figures.p50_ms <= status.figures.p99_ms
    shown = edge("status").stdout
    assert "scaler probation 10 5 0/5" in " ".join(shown.split())
    assert "calls refused for their inputs: 5" in shown

    deploy(rig.bundle(4), name="first")
    assert run_app("for _ in range(9): sdk.infer('first', X * np.nan)").returncode == 0
    sdk.load("first").infer(X)  # Heard after any fault that the app had to report.
    eventually(lambda: figures(agent.store, "first").calls == 10)
    found = figures(agent.store, "first")
    assert (found.nans, found.health) == (9, "probation")


def test_an_app_that_ends_on_its_first_error_is_still_heard(rig, agent):
    deploy(rig.bundle(2))
    deploy(rig.bundle(3, variants=error_on_large(3)))
    for _ in range(3):
        assert "InferenceError" in run_app("sdk.infer('scaler', LARGE)").stderr
    assert "It failed 3 times" in rolled_back().reason


def test_a_crash_inside_a_call_counts_and_being_killed_there_does_not(rig, agent):
    deploy(rig.bundle(2))
    deploy(rig.bundle(3))
    dying = """
import os, resource, onnxruntime
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
onnxruntime.InferenceSession.run = lambda *arguments: os.kill(os.getpid(), int(sys.argv[1]))
sdk.infer("scaler", X)
"""
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT):
        assert run_app(dying, str(int(number))).returncode == -number
    eventually(lambda: figures(agent.store).crashes == 2)
    assert model_status().state == "active"
    run_app(dying, str(int(signal.SIGSEGV)))
    assert "crashed or hung 3 times" in rolled_back().reason


def test_latency_beyond_the_limit_is_rolled_back(rig, agent):
    deploy(rig.bundle(2))
    edge("deploy", rig.bundle(3), "--device", "cam-1", "--max-latency", "0.002")
    model = sdk.load("scaler", shared=True)
    eventually(lambda: model.infer(X)[0, 0] == 2)
    assert "over the limit of 0.002 ms" in rolled_back().reason


def test_calls_wait_for_no_agent_and_are_counted_once_it_is_back(rig, agent):
    deploy(rig.bundle(2))
    model = sdk.load("scaler")
    agent.process.send_signal(signal.SIGSTOP)
    for _ in range(2000):
        model.infer(X)
    agent.process.send_signal(signal.SIGCONT)
    eventually(lambda: figures(agent.store).calls == 2000)
    agent.stop()
    for _ in range(3000):
        model.infer(X)
    serving(agent)
    eventually(lambda: figures(agent.store).calls == 5000)
    assert 32 <= figures(agent.store).checked < 5000
