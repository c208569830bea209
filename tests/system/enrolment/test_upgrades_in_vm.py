"""`edge device upgrade`, to a service under real systemd on a device with no internet."""

import io
import json
import os
import random
import shutil
import subprocess
import zipfile
from collections import Counter

import pytest
from msgspec.structs import replace

import host_tools
from sdk.base.locks import locked
from sdk.base.process import python_command
from sdk.setup.wheel import WHEEL_INSTALLER, own_wheel
from sdk.version import VERSION
from tests.launched import agent_wheel
from tests.processes import eventually
from tests.system.machines import upgrade_check
from tests.system.machines.upgrade_check import STAGES, STATE
from tests.system.machines.virtual import Machine
from tests.system.machines.virtual_image import BROKER_PORT
from tests.system.machines.wheels import write_wheel
from tests.system.rig import Rig
from tests.tools import edge

pytestmark = [pytest.mark.full, pytest.mark.timeout(5400)]

INSTALL = f"python3 {WHEEL_INSTALLER} --config cam-1.toml --target rpi --json"
# Code for the end of a new agent's `agent/cli.py`.
MIGRATES_AND_CRASHES = f"""
import json, pathlib
from sdk.base.files import write_atomically
for path in pathlib.Path("{STATE}/store/agent").glob("ledger.*"):
    write_atomically(path, json.dumps({{**json.loads(path.read_bytes()), "format": 99}}).encode())
raise RuntimeError("broken on purpose")
"""
CANNOT_CONNECT = "from sdk.protocol.broker import Broker; Broker.port = 1"
SAYS_WHO_RUNS_IT = f"import os; open(f'{STATE}/{{__name__}}-ran-as-{{os.getuid()}}', 'w').close()"

# Each fault's stage, and the most of the machine's seconds that it waits within that stage.
DOWNLOAD, UNPACKING, SWITCH = ("download", 0.1), ("unpacking", 0.3), ("switch", 0)
AIMS = {
    "rolled_back": (
        *[DOWNLOAD] * 3,
        *[UNPACKING] * 2,
        SWITCH,
        *[("launcher", 0.9)] * 2,
        ("trial", 0.5),
        *[("fall-back", 0.9)] * 3,
    ),
    # A trial has three starts, so a good agent outlives two faults after the switch.
    "active": (
        *[DOWNLOAD] * 4,
        *[UNPACKING] * 4,
        *[("checks", 2)] * 2,
        SWITCH,
        ("trial", 3),
        ("confirmation", 0),
    ),
}


@pytest.fixture
def installed(tmp_path_factory, edge_home):
    """The disk of a device that serves a model to an app. This computer becomes its host.

    It is made once, for all of the run's workers.
    """
    run = tmp_path_factory.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "installed-vm"
    with locked(folder.with_suffix(".lock"), timeout=3000):
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(folder, edge_home)
    shutil.copytree(folder / "home", edge_home, dirs_exist_ok=True)
    return folder / "installed"


def install(folder, home):
    (files := folder / "files").mkdir(parents=True)
    shutil.copy(upgrade_check.__file__, files)
    with Rig(folder) as rig:
        config, port = files / "cam-1.toml", rig.mosquitto.port
        # The machine's clock falls behind the broker's while it computes.
        rig.fleet.set_broker(replace(rig.mosquitto.broker, keepalive=1200))
        edge("device", "add", "cam-1", "--target", "rpi", "-o", config)
        config.write_text(config.read_text().replace(f':{port}"', f':{BROKER_PORT}"'))
        with Machine(folder, files, port) as machine:
            machine.boot().run(INSTALL)
            edge("deploy", rig.bundle(2, target="rpi"), "--device", "cam-1")
            machine.run("mkdir /opt/app && cp -a /opt/edgeship/current/lib/*/*/sdk /opt/app")
            machine.call(upgrade_check.write_app)
            machine.run("useradd --groups edgeship app && systemctl enable app")
            machine.run("systemctl stop edgeship-agent && sync")
            machine.cut_power()
            shutil.copytree(home, folder / "home")
            machine.disk.rename(folder / "installed")


@pytest.fixture
def machine(installed, rig, tmp_path):
    with Machine(tmp_path, port=rig.mosquitto.port, disk=installed) as made:
        made.boot()
        assert_well(made, VERSION)
        yield made


class Upgrade:
    """The command, which runs while the test does other things."""

    def __init__(self, *wheels):
        given = (f"--wheels={each}" for each in wheels)
        words = ("device", "upgrade", "cam-1", *given, "--timeout=3000", "--soak=0", "--json")
        self._log = wheels[0].with_name("log")
        with self._log.open("w") as log:
            command = python_command("host_tools.cli.main", *words)
            self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._process:
            self._process.kill()

    def ends(self, state):
        """Wait for the command, and give the reason that it shows."""
        output, _ = self._process.communicate()
        outcomes = json.loads(output).get("devices", [])
        assert [each["state"] for each in outcomes] == [state], (output, self._log.read_text())
        assert self._process.returncode == (state != "active")
        return outcomes[0]["reason"]


def upgrade(state, *wheels):
    with Upgrade(*wheels) as running:
        return running.ends(state)


def assert_well(machine, agent):
    """The host reaches that agent, its model is active, and the app has had only right answers."""

    def online():
        return next((each for each in host_tools.status().devices if each.online), None)

    device = eventually(online, 600)
    assert device.agent == agent
    assert [(it.model, it.state, it.problem) for it in device.models] == [
        ("scaler", "active", None)
    ]
    machine.call(upgrade_check.check_app)


def needing(distribution, number):
    """The description of an agent that has one more requirement."""
    with zipfile.ZipFile(io.BytesIO(own_wheel())) as wheel:
        text = wheel.read(f"edgeship-{VERSION}.dist-info/METADATA").decode()
    text = text.replace(
        f"\nVersion: {VERSION}\n", f"\nVersion: {number}\nRequires-Dist: {distribution}\n"
    )
    return {f"edgeship-{number}.dist-info/METADATA": text}


def test_a_power_cut_loses_what_was_not_flushed(tmp_path):
    with Machine(tmp_path) as machine:
        machine.boot().run("echo flushed >file && sync && echo lost >new && mv new file")
        machine.cut_power()
        assert machine.boot().run("cat file") == "flushed"


def test_a_good_agent_stays_and_bad_ones_give_way(machine, tmp_path):
    sandbox = machine.call(upgrade_check.confinement)
    user = machine.run("id -u edgeship")
    assert sandbox["Uid"].split() == [user] * 4 != ["0"] * 4
    assert (int(sandbox["CapBnd"], 16), sandbox["NoNewPrivs"], sandbox["Seccomp"]) == (0, "1", "2")

    lacking = write_wheel(tmp_path, "lacking", "1.0", {"lacking.py": SAYS_WHO_RUNS_IT})
    telltales = dict.fromkeys(("agent/__init__.py", "sitecustomize.py"), SAYS_WHO_RUNS_IT)
    files = {**telltales, **needing("lacking", "90.0")}
    upgrade("active", agent_wheel(tmp_path, "90.0", "import lacking", files), lacking)
    assert_well(machine, "90.0")
    assert machine.call(upgrade_check.confinement) == sandbox

    reason = upgrade("rolled_back", agent_wheel(tmp_path, "91.0", MIGRATES_AND_CRASHES))
    assert "broken on purpose" in reason
    assert "ledger.json is put back" in machine.console
    assert_well(machine, "90.0")

    machine.run(
        "cd /etc/systemd/system && mkdir edgeship-agent.service.d && "
        "printf '[Service]\\nEnvironment=EDGE_TRIAL_SECONDS=10\\n' "
        ">edgeship-agent.service.d/hurry.conf && systemctl daemon-reload"
    )
    reason = upgrade("rolled_back", agent_wheel(tmp_path, "92.0", CANNOT_CONNECT))
    assert "did not reach the broker" in reason
    assert_well(machine, "90.0")

    status = json.loads(machine.run("edge-agent status --json"))
    assert (status["running"], status["upgrade"]["state"]) == (True, "rolled_back")
    assert "onnxruntime" in machine.run("edge-agent doctor")
    assert json.loads(machine.run(INSTALL))["upgraded"]
    assert_well(machine, VERSION)

    # Root has run its commands and the installer, and none of them has run the upgrade.
    ran = machine.run(f"cd {STATE} && echo *-ran-as-*").split()
    assert {f"agent-ran-as-{user}", f"lacking-ran-as-{user}"} <= set(ran)
    assert all(name.endswith(f"-as-{user}") for name in ran), ran
    roots = "/opt/edgeship /usr/local/bin /etc/systemd/system"
    assert machine.run(f"busybox find {roots} ! -type l '(' ! -user 0 -o -perm +022 ')'") == ""


@pytest.mark.parametrize("seed", [1, 2])
def test_25_kills_and_power_cuts_during_upgrades(machine, tmp_path, seed):
    dice, struck, agent = random.Random(seed), [], VERSION
    faults = ["cut"] * 5 + ["kill", "kill all"] * 10
    dice.shuffle(faults)

    def is_enough():
        return len(struck) >= len(faults) and {stage for stage, _ in struck} == set(STAGES)

    # Two upgrades are enough, unless a stage ends before its fault is due.
    for turn, outcome in enumerate(["rolled_back", "active"] * 3):
        number, is_good = f"9{turn}.0", outcome == "active"
        # The ballast makes the download last.
        ballast = {"agent/ballast": dice.randbytes(6_000_000)}
        wheel = agent_wheel(tmp_path, number, None if is_good else MIGRATES_AND_CRASHES, ballast)
        after = machine.call(upgrade_check.sequence)
        with Upgrade(wheel) as running:
            for stage, longest in AIMS[outcome]:
                if is_enough():
                    break
                fault, delay = faults[len(struck) % len(faults)], dice.uniform(0, longest)
                if machine.call(upgrade_check.strike, after, stage, delay, fault):
                    struck.append((stage, fault))
                    if fault == "cut":
                        machine.cut_power()
                        machine.boot()
            reason = running.ends(outcome)
        assert is_good or "at each of 3 starts" in reason
        agent = number if is_good else agent
        assert_well(machine, agent)
        if is_enough():
            break
    print(f"Faults in {turn + 1} upgrades: {dict(Counter(struck))}")
    assert is_enough()

    machine.cut_power()
    assert_well(machine.boot(), agent)
