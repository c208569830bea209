"""What a fleet file may say, and what is refused before any device is contacted."""

import codecs

import pytest
import typer

import host_tools
from host_tools.cli.app import app, run
from host_tools.fleet.devices import Device, register_all
from host_tools.fleet.home import Fleet
from host_tools.planning.fleet_file import KEYS, read_fleet_file
from sdk.errors import InputError
from tests.system.rig import scaler_bundle

HEAD = '[[deploy]]\nbundle = "scaler-0.edge"\n'
NORTH = HEAD + 'tags = { site = "north" }\n'
OTHER = NORTH.replace("-0", "-1")


@pytest.fixture
def path(tmp_path):
    for factor in (2, 3):
        scaler_bundle(tmp_path, factor, target="rpi")
    devices = [("cam-1", "rpi", "north"), ("cam-2", "rpi", "south"), ("orin", "jetson", "north")]
    register_all(Fleet.open(), [Device(n, "k", kind, {"site": at}) for n, kind, at in devices])
    return tmp_path / "fleet.toml"


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        ('tag = "site=north"', {"tags": {"site": "north"}}),
        ('[deploy.tags]\nSite = "North"\nrow = 7', {"tags": {"Site": "North", "row": "7"}}),
        ('device = "Cam, cam-2"', {"devices": ["Cam", "cam-2"]}),
        ('Target = "RPI"\ncanary = 2\nsoak = "5s"', {"target": "rpi", "canary": 2, "soak": 5}),
        ('target = "rpi"\nmax-latency = "40ms"', {"max_latency_ms": 40}),
        ('target = "rpi"\nmax_latency_ms = 40\nmax-change = "5%"', {"max_change": 5}),
    ],
)
def test_the_flags_spellings_and_pythons_are_both_taken(path, lines, settings):
    path.write_text(HEAD + lines)
    [table] = read_fleet_file(path)
    assert settings.items() <= table.settings.items()


def test_paths_start_at_a_file_that_windows_saved(path, monkeypatch):
    (path.parent / "data").mkdir()
    (path.parent / "data" / "x.npz").touch()
    text = NORTH + "samples = 'data\\x.npz'\nname = 'Yolo'\n"
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    monkeypatch.chdir(path.parent / "data")
    [table] = read_fleet_file(path)
    assert table.bundle == path.parent / "scaler-0.edge"
    assert table.options == {"samples": path.parent / "data" / "x.npz", "name": "Yolo"}


def test_each_flag_that_only_deploy_has_is_a_key():
    commands = typer.main.get_command(app).commands
    deploy, build = ({it.opts[0] for it in commands[name].params} for name in ("deploy", "build"))
    assert {it[2:].replace("-", "_") for it in deploy - build - {"--yes", "--dry-run"}} <= KEYS


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has no table"),
        ("# [[deploy]]\n", "has no table"),
        ("[[deploy]]\n", "table 1: `bundle` must give"),
        (HEAD, "chooses no devices"),
        (NORTH[:-8], "Unterminated"),
        (NORTH.replace("= {", "=\u00a0{"), "line 3.*no-break space"),
        (NORTH + 'name = ""', "'' cannot name a model"),
        (HEAD + "tags = {}", "`tags` is empty"),
        (HEAD + "devices = []", "`devices` is empty"),
        (NORTH + 'devices = ["cam-1"]', "Give only one"),
        (NORTH + NORTH + "canery = 1", "table 2: There is no key 'canery'. Did you mean 'canary'"),
        (NORTH.replace("deploy", "deploys"), "Did you mean 'deploy'"),
        (NORTH.replace("bundle", "model"), "Did you mean 'bundle'"),
        (NORTH.replace("-0", "-9"), "does not exist.*Did you mean"),
        (NORTH.replace("scaler-0.edge", "fleet.toml"), "not a .edge file"),
        ("canary = 1\n" + NORTH, r"Move it below a \[\[deploy\]\]"),
        ('[models.det]\nmodel = "det.onnx"', "describes a release"),
        (NORTH + 'variant = "onnx-int8"', "is built already"),
        (NORTH + "canary = 0.1", "`canary` cannot be 0.1"),
        (NORTH + "soak = 5", "`soak` has no effect without `canary`"),
        (NORTH + "canary = 1\nshadow = true", "`shadow` answers no app"),
        (NORTH + "min-active = 2", "only 1 devices are chosen"),
        (NORTH + 'target = "coral"', "built for rpi, not coral"),
        (NORTH.replace("north", "nroth"), "No rpi device with site=nroth .* mean 'site=north'"),
        (HEAD + 'devices = ["cam-11"]', "No device 'cam-11' is enrolled. Did you mean 'cam-1'"),
        (HEAD + 'devices = ["orin"]', "built for rpi, and 'orin' has the target jetson"),
        (
            NORTH + OTHER,
            r"table 1 \(scaler-0.edge\) and table 2 \(scaler-1.edge\) give 'cam-1' two",
        ),
        (NORTH + NORTH + "max-threads = 1", "with different options"),
        (NORTH + NORTH + 'name = "Scaler"', "differ only in case"),
        ("format = 2\n" + NORTH, "Upgrade edgeship"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(path, text, said):
    path.write_text(text)
    with pytest.raises(InputError, match=said) as caught:
        host_tools.apply(path, prune=True, confirm=True)
    assert str(caught.value).startswith(str(path))


def test_no_error_of_plan_has_the_status_of_a_change(path, capsys):
    path.write_text(NORTH)
    assert (run(["plan", str(path)]), run(["apply", str(path)])) == (2, 1)
    assert "No broker is set" in capsys.readouterr().err
