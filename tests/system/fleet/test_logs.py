import json
import signal
from contextlib import closing

import pytest

import host_tools
from sdk.base.process import python_command
from sdk.errors import EdgeError
from sdk.store.log import log_files
from tests.processes import Process, eventually
from tests.released import as_released
from tests.system.rig import deploy, scaler_bundle


def test_a_long_log_comes_whole_and_since_cuts_it(rig, agent):
    old = [f"2001-01-01 00:00:00,000 INFO line {n} {'x' * 60}" for n in range(1000)]
    log_files(agent.store.agent)[0].write_text("\n".join(old) + "\n")
    assert list(host_tools.logs("cam-1", lines=5000).lines[:1000]) == old
    assert len(host_tools.logs("cam-1").lines) == 100
    recent = host_tools.logs("cam-1", since="2h")
    assert "runs as 'cam-1'" in recent.lines[0]
    assert recent.note is None


def test_following_outlasts_a_restart_and_repeats_no_line(rig, agent, monkeypatch):
    monkeypatch.setattr("host_tools.monitoring.logs._POLL_SECONDS", 0.1)
    with closing(host_tools.follow_logs("cam-1")) as batches:
        seen = list(next(batches).lines)
        agent.kill()
        agent.start().wait_until_connected(2)
        deploy(rig.bundle(2))
        while not any("is active" in line for line in seen):
            seen += next(batches).lines
    assert seen == list(host_tools.logs("cam-1").lines[: len(seen)])


def test_following_this_computer_blocks_no_deployment_and_ends_with_ctrl_c(tmp_path):
    host_tools.deploy(scaler_bundle(tmp_path, 2))
    command = python_command("host_tools.cli.main", "logs", "local", "--follow", "--json")
    with Process(command, tmp_path / "out") as following:
        eventually(lambda: "is active" in following.log)
        second = host_tools.deploy(scaler_bundle(tmp_path, 3)).version
        eventually(lambda: f"{second} is active" in following.log)
        following.process.send_signal(signal.SIGINT)
        assert following.process.wait(30) == 0
    assert {json.loads(line)["device"] for line in following.log.splitlines()} == {"local"}


@pytest.mark.full
def test_an_old_agent_gives_its_last_lines_and_is_not_taken_to_have_filtered_them(rig):
    as_released(rig.enrol()).start().wait_until_connected()
    assert len(host_tools.logs("cam-1", lines=1).lines) == 1
    with pytest.raises(EdgeError, match="too old for --since"):
        host_tools.logs("cam-1", since="1h")
