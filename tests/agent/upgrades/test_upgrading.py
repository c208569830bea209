"""Real agents under the launcher, with a real broker."""

import json
import shutil
import threading
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import sdk
from sdk.base.formats import AGENT
from sdk.base.states import EntryState
from sdk.bundle.blob import Blob
from sdk.protocol.features import UPGRADES
from sdk.version import VERSION
from tests.agent.upgrades.bare_host import FLEET, BareHost
from tests.bundles import X, write_scaler_bundle
from tests.launched import CANNOT_CONNECT, CRASHES, HANGS, LaunchedAgent, agent_wheel
from tests.processes import Agent, Mosquitto, edge_agent, eventually, free_port

MIGRATES = """
import json, pathlib
for path in pathlib.Path({store!r}).glob("[am]*/*.[js]*"):
    path.write_text(json.dumps({{**json.loads(path.read_text()), "format": 99}}))
raise RuntimeError("migrated too early")
"""
WAITS_FOR = "import os, time\nwhile not os.path.exists({path!r}): time.sleep(0.05)"


class Site(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.mosquitto = folder, self.enter_context(Mosquitto(folder))
        self.host = self.enter_context(closing(BareHost(folder, self.mosquitto)))

    def start(self, kind=LaunchedAgent, *, model=False, http=None, **options):
        config = self.host.keys.config(self.folder, broker=self.mosquitto.broker, http=http)
        self.agent = self.enter_context(kind(config, self.folder, **options))
        eventually(lambda: self.host.report)
        if model:
            self.load(2)
        return self.host, self.agent

    def load(self, factor):
        keys, path = self.host.keys, self.folder / f"scaler-{factor}.edge"
        write_scaler_bundle(path, factor, FLEET, keys.owner, keys.chain)
        edge_agent("load", path, "--config", self.agent.config_path)

    def wheel(self, *arguments, **options):
        return agent_wheel(self.folder, *arguments, **options)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    with Site(tmp_path) as site:
        yield site


def build_of(wheel):
    return Blob.of_file(wheel).sha256


def library(folder):
    path = folder / "novelty-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("novelty-1.0.data/purelib/novelty.py", "")
    return path


def test_a_good_upgrade_runs_with_its_new_library_while_an_app_calls(site):
    host, agent = site.start(model=True)
    assert UPGRADES in host.report.features and "msgspec" in host.report.platform.packages
    model, answers, done = sdk.load("scaler"), [], threading.Event()

    def call():
        while not done.wait(0.02):
            answers.append(float(model.infer(X)[0, 0]))

    app = threading.Thread(target=call)
    app.start()
    # A child process that ran the old code would leave no mark.
    mark = site.folder / "mark"
    marks = f"import novelty; open({str(mark)!r}, 'a').write(__import__('sys').argv[0] + ' ')"
    wheel = site.wheel("9.0", files={"agent/__init__.py": marks})
    try:
        outcome = host.upgrade(wheel, library(site.folder))
        assert app.is_alive()
    finally:
        done.set()
        app.join()
    assert outcome.state == EntryState.ACTIVE, agent.log
    assert (host.report.agent, host.report.build) == ("9.0", build_of(wheel))
    assert set(answers) == {2.0} and "-c" in mark.read_text().split()
    assert "leaves out" not in agent.log
    status = json.loads(edge_agent("status", "--config", agent.config_path, "--json").stdout)
    assert [each["model"] for each in status["models"]] == ["scaler"]
    assert status["upgrade"]["state"] == EntryState.ACTIVE


@pytest.mark.full
def test_the_command_on_the_device_runs_none_of_an_upgrades_code(site):
    host, agent = site.start(model=True)
    mark = site.folder / "mark"
    marks = f"import os; 'AS_ROOT' in os.environ and open({str(mark)!r}, 'a')"
    assert host.upgrade(site.wheel("9.0", files={"agent/__init__.py": marks})).active
    said = edge_agent("doctor", "--config", agent.config_path, "--json", env={"AS_ROOT": "1"})
    doctor = json.loads(said.stdout)
    assert doctor["agent"] == VERSION and not mark.exists()
    assert "onnxruntime on cpu" in [each["subject"] for each in doctor["findings"]]


def test_an_agent_that_migrates_and_crashes_gives_way_to_the_old_with_its_store(site):
    host, agent = site.start(model=True)
    before = host.report
    outcome = host.upgrade(site.wheel(append=MIGRATES.format(store=agent.config.store)))
    assert outcome.state == EntryState.ROLLED_BACK
    assert "3 starts" in outcome.reason and "migrated too early" in outcome.reason
    assert host.report.build == before.build and host.report.counter > before.counter
    assert host.report.models["scaler"].state == EntryState.ACTIVE
    assert float(sdk.load("scaler", follow=False).infer(X)[0, 0]) == 2


@pytest.mark.full
@pytest.mark.parametrize(("code", "why"), [(HANGS, "hung"), (CANNOT_CONNECT, "reach the broker")])
def test_a_trial_ends_in_time(site, code, why):
    host, _ = site.start(trial_seconds=15)
    outcome = host.upgrade(site.wheel("9.0", append=code))
    assert outcome.state == EntryState.ROLLED_BACK and why in outcome.reason
    assert host.report.agent == VERSION


@pytest.mark.full
@pytest.mark.parametrize(
    ("broken", "check"),
    [
        ("sdk/runtimes/ort/backend.py", "the runtime of 'scaler'"),
        ("sdk/app/deployed.py", "the answers of 'scaler'"),
        ("agent/serving/worker.py", "the shared serving of 'scaler'"),
        ("agent/http/server.py", "HTTP"),
    ],
)
def test_the_new_agent_must_serve_what_the_old_one_did(site, broken, check):
    assert (Path(sdk.__file__).parents[1] / broken).exists()
    host, _ = site.start(model=True, http=f"127.0.0.1:{free_port()}")
    outcome = host.upgrade(site.wheel(files={broken: CRASHES}))
    assert outcome.state == EntryState.ROLLED_BACK and check in outcome.reason
    assert host.report.models["scaler"].state == EntryState.ACTIVE


@pytest.mark.full
def test_a_power_cut_costs_no_upgrade_and_a_repeat_retries_after_three(site):
    host, agent = site.start()
    gate = site.folder / "gate"
    wheel = site.wheel("9.0", append=WAITS_FOR.format(path=str(gate)))

    def cut_at(start):
        eventually(lambda: (trial := agent.upgrades.read().trial) and trial.starts == start)
        agent.kill()
        agent.start()

    host.send(entry := host.entry(wheel))
    for start in (1, 2, 3):
        cut_at(start)
    assert host.outcome(entry).state == EntryState.ROLLED_BACK
    host.wanted.clear()
    host.send(entry := host.entry(wheel))
    cut_at(1)
    gate.touch()
    assert host.outcome(entry).state == EntryState.ACTIVE
    assert host.report.agent == "9.0" and host.wanted == []


@pytest.mark.full
def test_a_trial_is_withdrawn_by_a_later_entry_or_a_revocation(site):
    host, agent = site.start()
    stalls = (
        "from agent.upgrades import upgrader; upgrader.Upgrader.heard_broker = lambda self: None"
    )
    wheel = site.wheel("9.0", append=stalls)

    def on_trial():
        host.send(entry := host.entry(wheel))
        eventually(lambda: host.report.agent == "9.0")
        return entry

    on_trial()
    assert host.upgrade().state == EntryState.REMOVED and host.report.agent == VERSION
    entry = on_trial()
    host.keys.sign_list(revoked=True)
    host.send(entry)
    eventually(lambda: host.report.agent == VERSION)
    assert "revoked" in host.outcome(entry).reason and agent.upgrades.read().confirmed is None


@pytest.mark.full
def test_a_model_comes_before_a_download_and_waits_for_a_trial(site):
    host, agent = site.start(model=True)
    gate = site.folder / "gate"
    holds_trial = (
        "from agent.upgrades import upgrader; checks = upgrader.run_checks\n"
        "def held(*arguments):\n"
        f"    exec({WAITS_FOR.format(path=str(gate))!r}); return checks(*arguments)\n"
        "upgrader.run_checks = held"
    )
    host.is_sending = False
    host.send(entry := host.entry(site.wheel("9.0", append=holds_trial)))
    eventually(lambda: host.wanted)
    site.load(3)
    host.is_sending = True
    eventually(lambda: host.report.agent == "9.0")
    loading = threading.Thread(target=site.load, args=(4,))
    loading.start()
    eventually(lambda: host.report.models["scaler"].state == EntryState.PENDING)
    assert float(sdk.load("scaler", follow=False).infer(X)[0, 0]) == 3
    gate.touch()
    loading.join()
    assert host.outcome(entry).state == EntryState.ACTIVE, agent.log
    assert float(sdk.load("scaler", follow=False).infer(X)[0, 0]) == 4


@pytest.mark.full
def test_an_old_agent_is_never_replayed(site):
    host, agent = site.start()
    old, new = site.wheel(), site.wheel()
    host.send(first := host.entry(old))
    assert host.outcome(first).state == EntryState.ACTIVE
    host.send(second := host.entry(new))
    assert host.outcome(second).state == EntryState.ACTIVE
    assert (
        len(list(agent.upgrades.agents.iterdir()))
        == len(list(agent.upgrades.wheels.iterdir()))
        == 1
    )

    def is_refused(entry, why):
        count = agent.log.count(why)
        host.send(entry)
        eventually(lambda: agent.log.count(why) > count)
        return host.report.build == build_of(new)

    assert is_refused(first, "is older than")
    assert is_refused(host.entry(old, key=host.keys.plain), "no right to upgrade")
    host.restarted(agent, lambda: shutil.rmtree(agent.store.root))
    assert is_refused(first, "is older than")
    assert host.outcome(second).state == EntryState.ACTIVE

    def lose_everything():
        shutil.rmtree(agent.store.root)
        shutil.rmtree(agent.upgrades.root)

    unseen = host.entry(old)
    report = host.restarted(agent, agent.install)
    assert report.models[AGENT].state == EntryState.REMOVED and report.build != build_of(new)
    host.send(unseen)
    assert "earlier installation" in host.outcome(unseen).reason
    unseen = host.entry(old)
    host.restarted(agent, lose_everything)
    host.send(unseen)
    assert "earlier installation" in host.outcome(unseen).reason
    assert "older than the device's" in host.upgrade(site.wheel("0.0.1")).reason


@pytest.mark.full
def test_a_confirmed_agent_outlasts_a_revocation_but_not_damage(site):
    host, agent = site.start()
    wheel = site.wheel("9.0")
    version = host.upgrade(wheel).active.version
    site.load(3)
    host.keys.sign_list(revoked=True)
    host.send()
    eventually(lambda: host.report.models[AGENT].problem)
    report = host.restarted(agent)
    assert report.agent == "9.0" and "revoked" in report.models[AGENT].problem

    host.send(entry := host.entry(wheel, key=host.keys.owner))
    assert host.outcome(entry).problem is None and agent.upgrades.read().confirmed.entry == entry

    damaged = agent.upgrades.site(version) / "agent/health.py"
    report = host.restarted(agent, lambda: damaged.write_text(CRASHES))
    assert (report.agent, report.models[AGENT].state) == (VERSION, EntryState.ROLLED_BACK)
    assert "agent/health.py is damaged" in report.models[AGENT].problem
    host.send(entry := host.entry(wheel, key=host.keys.owner))
    outcome = host.outcome(entry)
    assert (outcome.state, outcome.problem, host.report.agent) == (EntryState.ACTIVE, None, "9.0")


@pytest.mark.full
def test_a_device_is_repaired_from_afar_though_the_installed_agent_cannot_open_its_store(site):
    host, agent = site.start(model=True)
    migrates = (
        "from agent.state import ledger_file as it; it.LEDGER_FORMAT = 2; read = it.read_ledger\n"
        "from agent.wiring import parts\n"
        "parts.read_ledger = lambda store: replace(read(store), format=2)"
    )
    wheel = site.wheel("9.0", append=migrates)
    damaged = agent.upgrades.site(host.upgrade(wheel).active.version) / "agent/health.py"
    report = host.restarted(agent, lambda: damaged.write_text(CRASHES))
    assert report.agent == VERSION and "cannot open the store" in report.models[AGENT].problem
    outcome = host.upgrade(wheel)
    assert (outcome.state, outcome.problem, host.report.agent) == (EntryState.ACTIVE, None, "9.0")
    assert host.report.models["scaler"].state == EntryState.ACTIVE
    assert float(sdk.load("scaler", follow=False).infer(X)[0, 0]) == 2


def test_an_agent_without_the_launcher_says_that_it_takes_no_upgrade(site):
    host, _ = site.start(Agent)
    assert UPGRADES not in host.report.features
    outcome = host.upgrade(library(site.folder).rename(site.folder / "edgeship-9-py3-none-any.whl"))
    assert outcome.state == EntryState.REJECTED and "over ssh" in outcome.reason
