"""`edge device add`, through a real sshd, sudo, pip and apt, on a board in its own namespaces."""

import json
import os
import pty
import select
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

from sdk.setup.wheel import WHEEL_NAME
from tests import pages
from tests.processes import eventually
from tests.system.machines.namespaces import PASSWORD, SITE, Board
from tests.system.machines.wheels import write_broken_copy, write_wheel
from tests.system.rig import scaler_bundle
from tests.tools import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

ADD, DEPLOY = (
    shlex.split(block.code)[1:]
    for block in pages.blocks((ROOT / "docs/tutorial.md").read_text("utf-8"))
    if block.mark == "board"
)
CONFIG = "/etc/edgeship/agent.toml"
PYTHON = "/opt/edgeship/current/bin/python"


@pytest.fixture
def board(tmp_path):
    with Board(tmp_path) as made:
        yield made.boot()


def add(board, *options, password=PASSWORD, status=0):
    options = (*options, "--sudo-password-file", "-", "--json")
    return json.loads(board.edge(*ADD, *options, input=f"{password}\n", status=status).stdout)


def on_a_terminal(board, *arguments):
    """Run `edge`, typing the password at each prompt. Gives all that the terminal showed."""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *board.edge_command(*arguments)]
    ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    shown = b""
    with subprocess.Popen(command, env=board.laptop_environment, **ends) as process:
        while (ready := select.select([ours], [], [], 0.5)[0]) or process.poll() is None:
            if ready:
                shown += os.read(ours, 4096)
                if shown.endswith((b"password: ", b"password on me@cam-1: ")):
                    os.write(ours, f"{PASSWORD}\n".encode())
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0, shown.decode()
    return shown.decode()


def test_two_commands_put_a_model_on_a_jetsons_gpu(board, tmp_path):
    board.become_a_jetson()
    # None of its dependencies are in that folder.
    download = ("--python", "/usr/bin/python3", "download", "--no-deps", "--only-binary=:all:")
    subprocess.run([sys.executable, "-m", "pip", *download, "-d", tmp_path, "ncnn"], check=True)
    shutil.copy(next(tmp_path.glob("ncnn-*.whl")), board.path("/srv/wheels"))
    board.configure_ssh("PubkeyAuthentication no")
    system_packages = board.run(f"find {SITE} /opt/jetpack -name '*.py*' ! -name '*.pyc' -ls")

    shown = on_a_terminal(board, *ADD)
    assert "with the target jetson" in shown
    assert "JetPack 6.2" in shown
    assert (shown.count("'s password: "), shown.count("[sudo] password")) == (1, 1)
    assert "'s password: " in on_a_terminal(board, "status")

    board.configure_ssh()
    board.edge(*DEPLOY, cwd=ROOT)
    [device] = json.loads(board.edge("status", "--json").stdout)["devices"]
    assert device["online"]
    assert device["models"][0]["selected"]["runtime"] == "tensorrt"

    [app_command] = [line for line in shown.splitlines() if f"current/{WHEEL_NAME}" in line]
    board.run("python3 -m venv --system-site-packages app", "me")
    app = "import sdk, numpy; print(sdk.infer('fashion', numpy.zeros((1, 1, 28, 28), 'f')).shape)"
    output = board.run(f'. app/bin/activate; {app_command} -q && python -c "{app}"', "me")
    assert output.endswith("(1, 10)")
    board.run(f"app/bin/python -c 'import ncnn' && {PYTHON} -c 'import ncnn'", "me")

    installed = board.run("ls /opt/edgeship/current/lib/*/site-packages")
    assert "cuda_python-12.6.2" in installed
    assert not any(name in installed for name in ("onnxruntime", "tensorrt", "uvicorn"))
    assert (
        board.run(f"find {SITE} /opt/jetpack -name '*.py*' ! -name '*.pyc' -ls") == system_packages
    )
    assert {"video", "edgeship"} <= set(board.run("id -Gn edgeship").split())
    assert "edgeship" in board.run("id -Gn", "me")
    assert "denied" in board.run(f"cat {CONFIG}", "me", status=1)
    key = tomllib.loads(board.path(CONFIG).read_text())["device_key"]
    seen = shown + (tmp_path / "command_lines").read_text() + board.run("cat /run/*.log")
    assert key not in seen
    assert "horse" not in seen
    assert board.run(f"grep -rl {key} /tmp /home /opt/edgeship /var/lib/edgeship", status=1) == ""


def test_upgrades_keep_what_works(board, tmp_path):
    extra = write_wheel(tmp_path, "gpu_extra", "1.0", {"gpu_extra.py": ""})
    write_wheel(board.path("/srv/wheels"), "openvino", "2026.1", {"openvino.py": "import gone"})
    first = add(board, "--tag", "site=north", "--package", extra)
    assert (first["upgraded"], first["device"]["target"]) == (False, "rpi")
    assert any("LiteRT is not installed" in note for note in first["notes"])
    left_out = dict(
        each.split(" is left out of the race: ") for each in first["notes"] if "race" in each
    )
    assert "No module named 'gone'" in left_out["OpenVINO"]
    assert "No matching distribution found for ncnn" in left_out["ncnn"]
    board.run(f"{PYTHON} -m pip show openvino", status=1)
    board.edge("deploy", scaler_bundle(tmp_path, 2, target="rpi"), "--device", "cam-1")
    edited = (
        board.path(CONFIG).read_text().replace("= 120", '= 30  # Mine.\nhttp = "127.0.0.1:8000"')
    )
    board.path(CONFIG).write_text(edited)
    before = board.run("readlink /opt/edgeship/current")

    second = add(board, "--tag", "rack=3")
    assert second["upgraded"]
    assert second["device"] == {**first["device"], "tags": {"site": "north", "rack": "3"}}
    assert board.path(CONFIG).read_text() == edited
    board.run(f"{PYTHON} -c 'import gpu_extra, uvicorn'")
    current = board.run("ls -d /opt/edgeship/environments/*")
    assert current == board.run("readlink /opt/edgeship/current") != before

    # A runtime that no longer works is caught before the switch; a service that dies, after it.
    bad = write_wheel(tmp_path, "onnxruntime_gpu", "1.0", {"onnxruntime/__init__.py": "1 / 0"})
    assert "could no longer use onnxruntime" in add(board, "--package", bad, status=1)["error"]
    write_broken_copy(board.path(f"{current}/{WHEEL_NAME}"), board.path(f"/srv/{WHEEL_NAME}"))
    said = board.run(f"python3 /srv/{WHEEL_NAME}/agent/service --config {CONFIG}", status=1)
    assert "broken on purpose" in said
    assert "The earlier agent is running again" in said
    assert board.run("ls -d /opt/edgeship/environments/*") == current
    [device] = json.loads(board.edge("status", "--json").stdout)["devices"]
    assert (device["online"], device["models"][0]["state"]) == (True, "active")

    assert "sudo" in board.run("edge-agent uninstall", "me", status=2)
    assert "Kept /etc/edgeship, /var/lib/edgeship" in board.run("edge-agent uninstall")
    assert board.run("ls /opt /usr/local/bin /etc/systemd/system | grep -c edge", status=1) == "0"
    assert board.path(CONFIG).read_text() == edited


def test_by_file_on_a_system_without_venv(board, tmp_path):
    # The package as it is installed here, put back in a folder that is the board's apt source.
    board.run(
        "set -e; name=$(readlink /usr/bin/python3)-venv; mkdir -p /srv/apt/p/DEBIAN; cd /srv/apt; "
        "cp -r --parents /usr/lib/python3.*/ensurepip p; "
        'printf "Package: $name\\nVersion: 1\\nArchitecture: all\\nMaintainer: none\\n'
        'Description: venv\\n" | tee Packages >p/DEBIAN/control; dpkg-deb -b p venv.deb; '
        'printf "Filename: ./venv.deb\\nSize: $(stat -c %s venv.deb)\\n" >>Packages; '
        "echo SHA256: $(sha256sum venv.deb | head -c 64) >>Packages; "
        "echo 'deb [trusted=yes] file:/srv/apt ./' >/etc/apt/sources.list; "
        "apt-get remove -y $name; rm -rf /usr/lib/python3.*/ensurepip"
    )
    options = ("device", "add", "cam-1", "--target", "coral", "--json")
    written = json.loads(board.edge(*options, "-o", tmp_path / "cam-1.toml").stdout)
    for path in written["files"]:
        shutil.copy(path, board.path("/home/me"))
    board.path("/etc/sudoers.d/me").write_text("me ALL=(ALL) NOPASSWD: ALL\n")
    # pip's settings are the user's, not root's.
    board.run("mkdir -p /home/me/.config/pip; mv /etc/pip.conf /home/me/.config/pip")

    said = board.run(written["install_command"], "me")
    assert "-venv with apt" in said
    assert "installed and running, with the target coral" in said
    assert "libedgetpu is not installed" in said
    assert {"plugdev", "apex"} <= set(board.run("id -Gn edgeship").split())
    assert "18d1" in board.run("cat /etc/udev/rules.d/*edgeship*")

    shutil.copy(scaler_bundle(tmp_path, 3), board.path("/home/me/scaler.edge"))
    assert "serves" in board.run(f"sudo edge-agent load scaler.edge --config {CONFIG}", "me")
    assert "upgraded" in board.run("sudo edge-agent install --config cam-1.toml", "me")
    assert "scaler" in board.run("edge-agent status", "me")
    board.run("sudo edge-agent uninstall --purge", "me")
    board.run("! id edgeship && ! ls -d /etc/edgeship && ! ls -d /var/lib/edgeship")


def test_refusals_change_nothing(board):
    assert "--sudo-password-file" in board.edge(*ADD, status=2).stderr
    assert "sudo on me@cam-1 refused" in add(board, password="wrong", status=2)["error"]
    odd = "/no such/$(touch /srv/ran)'python"
    assert f"has no {odd}" in add(board, "--python", odd, status=2)["error"]
    board.run("cp /usr/bin/python3 /home/me/python3")
    assert "home" in add(board, "--python", "/home/me/python3", status=2)["error"]
    board.run("rm /srv/wheels/msgspec*")
    error = add(board, status=1)["error"]
    assert "msgspec" in error
    assert "find-links" in error
    assert board.run("find /opt /tmp /srv/ran -type f 2>/dev/null; true") == ""
    assert json.loads(board.edge("device", "list", "--json").stdout) == {"devices": []}


def test_a_transfer_resumes_after_the_link_dies_silently(board, tmp_path):
    add(board)
    bundle = scaler_bundle(tmp_path, 2, target="rpi", padding=os.urandom(40_000_000))
    command = board.edge_command("deploy", bundle, "--device", "cam-1", "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    partial = board.path("/var/lib/edgeship/store/partial")
    with subprocess.Popen(command, env=board.laptop_environment, **pipes) as deploying:
        eventually(lambda: any(each.stat().st_size > 4e6 for each in partial.glob("*/*")), 300)
        # The laptop moves to another address: sshd hears nothing more, and keeps its listener.
        board.on_laptop("ip address flush dev cable; ip address add 192.0.2.9/24 dev cable")
        output, errors = deploying.communicate(timeout=600)
    assert "is being reopened" in errors
    [outcome] = json.loads(output)["devices"]
    assert outcome["state"] == "active", outcome
    assert outcome["bytes_received"] < 42_000_000
    assert "Address already in use" in board.run("cat /run/sshd.log")
