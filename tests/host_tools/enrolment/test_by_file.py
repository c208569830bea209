import ast
import json
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from host_tools.enrolment.adding import add_device
from host_tools.enrolment.fleet_setup import init
from host_tools.enrolment.register import list_devices, remove_device
from host_tools.fleet.logins import Credentials
from sdk.bundle.signing import SigningKey, fingerprint
from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.setup.device_config import read_config
from sdk.setup.wheel import WHEEL_INSTALLER, WHEEL_NAME, own_wheel
from tests.processes import free_port
from tests.tools import edge, edge_json


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_add_list_and_remove():
    said = edge(
        "device", "add", "cam-1", "--target", "jetson", "--tag", "a=b", "-o", "c.toml"
    ).stdout
    config = read_config(Path("c.toml"))
    assert Path("c.toml").stat().st_mode & 0o077 == 0
    assert config.device_key not in said
    assert "No broker is set" in said
    [listed] = edge_json("device", "list")["devices"]
    assert (listed["target"], listed["tags"]) == ("jetson", {"a": "b"})
    assert listed["fingerprint"] == fingerprint(SigningKey(config.device_key).public)
    assert "uninstall" in edge("device", "remove", "cam-1").stdout
    assert not list_devices().devices
    with pytest.raises(InputError, match="No device 'cam-1'"):
        remove_device("cam-1")


def test_the_printed_command_runs_from_the_bare_wheel():
    written = add_device("cam-1", output="my config.toml", python="/no/python")
    _, _, *arguments = shlex.split(written.install_command)
    bare = [sys.executable, "-S", "-I", *arguments, "--json"]
    result = subprocess.run(bare, capture_output=True, text=True, check=False)
    assert result.returncode == 2, result.stderr
    assert "no Python at /no/python" in json.loads(result.stdout)["error"]


def test_the_wheel_installs_and_packs_itself_again_byte_for_byte():
    Path(WHEEL_NAME).write_bytes(own_wheel())
    assert not [name for name in zipfile.ZipFile(WHEEL_NAME).namelist() if name.endswith(".pyc")]
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "-q", "--target", "site", WHEEL_NAME], check=True)
    assert Path("site/bin/edge-agent").exists()
    # Another computer has another zlib, metadata from another build tool, and an editor's files.
    [about] = Path("site").glob("*.dist-info/METADATA")
    lines = about.read_text().splitlines()
    about.write_text("\n".join(["Metadata-Version: 2.4", *lines[:0:-1], "", "A README."]))
    for stray in ("cli.py~", "cli.py.orig", "#cli.py#"):
        Path("site/agent", stray).touch()
    code = (
        "import sys, zlib, sdk.setup.wheel as w; real = zlib.compressobj; "
        "zlib.compressobj = lambda _, *rest: real(1, *rest); sys.stdout.buffer.write(w.own_wheel())"
    )
    again = subprocess.check_output([sys.executable, "-S", "-c", code], cwd="site")
    assert again == Path(WHEEL_NAME).read_bytes()


def test_repeating_keeps_key_target_and_tags():
    first = add_device("cam-1", output="a.toml", target="coral", tags={"a": "1", "b": "2"}).device
    text = Path("a.toml").read_text()
    assert add_device("cam-1", output="a.toml").device == first
    assert Path("a.toml").read_text() == text
    elsewhere = add_device("cam-1", output="b.toml", tags={"a": "", "c": "3"})
    assert elsewhere.device.fingerprint == first.fingerprint
    assert elsewhere.device.tags == {"b": "2", "c": "3"}
    assert "device_key" not in Path("b.toml").read_text()


def test_a_device_may_have_credentials_of_its_own():
    nobody = f"mqtts://127.0.0.1:{free_port()}"
    init(Broker(nobody, username="host", password="sesame"), check=False)
    added = add_device("cam-1", output="a.toml", credentials=Credentials("cam-1", "its own"))
    assert "Cannot use the broker" in added.notes[-1]
    assert read_config(Path("a.toml")).broker.password == "its own"
    assert "sesame" not in Path("a.toml").read_text()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("cam-2", {}, "either --ssh"),
        ("cam-2", {"ssh": "cam", "output": "x"}, "either --ssh"),
        ("../cam", {"output": "x"}, "cannot name a device"),
        ("local", {"output": "x"}, "this computer"),
        ("CAM-1", {"output": "x"}, "enrolled already"),
        ("cam-2", {"output": "x", "target": "local"}, "this computer"),
        ("cam-2", {"output": "x", "target": "nano"}, "no target"),
        ("cam-2", {"output": "x", "tags": {"a": "1\n2"}}, "one line"),
        ("cam-2", {"output": "x", "packages": ["a.toml"]}, ".whl or .deb"),
        ("cam-2", {"output": "x", "credentials": Credentials("me")}, "edge init"),
        ("cam-2", {"output": "a.toml"}, "no config of 'cam-2'"),
        ("cam-2", {"output": "."}, "exists"),
        ("cam-2", {"output": "no/x"}, "no folder"),
        ("cam-2", {"ssh": "-V"}, "not an ssh destination"),
        ("cam-2", {"ssh": "me@-V"}, "not an ssh destination"),
        ("cam-2", {"ssh": "cam; true"}, "not an ssh destination"),
        ("cam-2", {"ssh": "me@cam:2222"}, "ssh://me@cam:2222"),
    ],
)
def test_bad_input_changes_nothing(name, options, words):
    first = add_device("cam-1", output="a.toml").device
    text = Path("a.toml").read_text()
    with pytest.raises(InputError, match=words):
        add_device(name, **options)
    assert list_devices().devices == (first,)
    assert Path("a.toml").read_text() == text
    assert not Path("x").exists()


def test_an_old_python_that_runs_the_installer_is_refused_by_name():
    Path(WHEEL_NAME).write_bytes(own_wheel())
    ast.parse(zipfile.ZipFile(WHEEL_NAME).read("agent/service/__main__.py"), feature_version=(3, 5))
    code = f"import runpy, sys; sys.version_info = (3, 6); runpy.run_path({WHEEL_INSTALLER!r})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 2
    assert "is Python 3.6" in result.stderr
    assert "--python PATH" in result.stderr
