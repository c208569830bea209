import subprocess
import sys

import pytest

from agent import doctor
from agent.service import activation
from agent.service.environment import choose_python
from agent.service.sandbox import sandbox_of
from agent.service.unit import render_unit
from sdk.base.paths import SYSTEM_ENVIRONMENT, SYSTEM_STORE
from sdk.errors import EdgeError, InputError
from sdk.hardware.capability import Capability
from sdk.store.reader import Store
from tests.tools import program


@pytest.mark.parametrize(
    ("answer", "words"),
    [("3 7 8", "Python 3.7.*--python PATH"), ("3 11 4", "32-bit.*64-bit"), ("", "is not Python")],
)
def test_a_python_that_cannot_work_is_refused_by_name(tmp_path, answer, words):
    python = tmp_path / "python3"
    python.write_text(f"#!/bin/sh\necho {answer}\n")
    python.chmod(0o755)
    with pytest.raises(InputError, match=words):
        choose_python(str(python))


@pytest.mark.parametrize("store", [str(SYSTEM_STORE), "/mnt/my disk/100%"])
def test_systemd_accepts_the_unit_and_rates_it_safe(tmp_path, store):
    unit = tmp_path / "edgeship-agent.service"
    unit.write_text(render_unit(store).replace(f"{SYSTEM_ENVIRONMENT}/bin/python", "/bin/true"))
    for check in (
        ["verify", "--recursive-errors=no"],
        ["security", "--offline=true", "--threshold=30"],
    ):
        command = [program("systemd-analyze"), *check, unit]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr


def test_the_doctors_fixes_suit_the_service(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/opt/edgeship/environments/1")
    monkeypatch.setattr(sys, "executable", f"{sys.prefix}/bin/python")
    broken = [
        Capability("litert", "cpu", False, fix=f"{sys.executable} -m pip install x"),
        Capability("litert", "edgetpu", False, version="2.0", fix='sudo usermod -aG apex "$USER"'),
    ]
    fixes = [finding.fix for finding in doctor.diagnose(Store(tmp_path), broken).findings]
    assert "sudo /opt/edgeship/current/bin/python -m pip install x" in fixes
    assert "sudo usermod -aG apex edgeship && sudo systemctl restart edgeship-agent" in fixes


def test_an_upgrade_may_lose_only_a_backend_that_is_optional_or_dropped(tmp_path, monkeypatch):
    found = doctor.diagnose(Store(tmp_path), [Capability("onnxruntime", "cpu", True)])
    monkeypatch.setattr(activation, "_diagnose", lambda setup: found)
    before = {"onnxruntime on cpu", "onnxruntime on acl", "openvino on cpu"}
    assert activation._check(tmp_path, before, Store(tmp_path), ()) == found
    with pytest.raises(EdgeError, match="could no longer use litert on edgetpu,"):
        activation._check(tmp_path, {*before, "litert on edgetpu"}, Store(tmp_path), ())


def test_an_old_systemd_is_not_given_a_set_of_calls_that_it_lacks():
    assert "@system-service" in render_unit("/store", 239)
    assert "SystemCallFilter=~" in render_unit("/store", 237)


def test_the_trial_has_the_units_sandbox_with_its_owners_changes_and_none_of_its_actions():
    drop_in = (
        "[Unit]\nFailureAction=reboot\n[Service]\nExecStopPost=/sbin/reboot\nWatchdogSec=5\n"
        "# User=root\nNoNewPrivileges = no\nEnvironment=A=1 \\\nB=2\nSupplementaryGroups=gpu"
    )
    unit = render_unit("/store")
    *own, privileges, environment, groups = sandbox_of(unit, [drop_in])
    assert (privileges, groups) == ("NoNewPrivileges=no", "SupplementaryGroups=gpu")
    assert environment.split() == ["Environment=A=1", "B=2"]
    limits = unit[unit.index("UMask") : unit.index("[Install]")].splitlines()
    assert {line for line in limits if line and not line.startswith("#")} < set(own)
    assert "User=edgeship" in own
    assert not [line for line in own if line.startswith(("Exec", "Restart=", "Watchdog", "Wanted"))]


def test_the_unit_makes_writable_no_path_that_the_agent_can_replace():
    assert 'ReadWritePaths="/var/lib/edgeship"\n' in render_unit("/var/lib/edgeship/store")
    assert '"/var/lib/edgeship" "/ssd/store" "-/ssd/store-captures"\n' in render_unit("/ssd/store")
