"""An idle agent has little memory to spare."""

import os
import subprocess
import sys

from tests.tools import ROOT


def test_the_agent_starts_without_the_code_that_it_seldom_needs():
    code = "import sys, agent.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    seldom = {
        "numpy",
        "statistics",
        "difflib",
        "urllib.request",
        "agent.bench.job",
        "agent.live.audit.trial",
        "agent.live.comparison.trial",
        "agent.upgrades.wheels",
        "sdk.checks.series",
        "sdk.protocol.sealing",
    }
    assert "agent.supervisor" in loaded
    assert seldom.isdisjoint(loaded)


def test_a_proxy_in_the_environment_leaves_paho_whole():
    code = "import agent.cli, paho.mqtt.client as paho; print(paho.urllib.request.getproxies())"
    proxy = "socks://127.0.0.1:1"
    env = {**os.environ, "MQTT_PROXY": proxy}
    assert proxy in subprocess.check_output([sys.executable, "-c", code], text=True, env=env)
