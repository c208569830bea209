"""An output replaces only an earlier file of its own kind, and never an input."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import host_tools
from host_tools.benchmark.chart import check_chart_path
from host_tools.benchmark.runs import Benchmark
from host_tools.fleet.home import Fleet
from host_tools.fleet.logins import Credentials
from host_tools.graph.files import saving
from host_tools.hub.config import read_hub_config
from sdk.errors import InputError
from sdk.protocol.broker import Broker
from sdk.setup.device_config import read_config
from sdk.setup.wheel import WHEEL_NAME
from tests.bundles import scaler
from tests.processes import free_port

WRITERS = {
    "build": (".edge", lambda out: host_tools.build("m.onnx", out)),
    "edit": (".onnx", lambda out: host_tools.edit("m.onnx", out, rename={"y": "z"})),
    "extract": (".onnx", lambda out: host_tools.extract("m.onnx", out, outputs=["y"])),
    "simplify": (".onnx", lambda out: host_tools.simplify("m.onnx", out)),
    "quantize": (".onnx", lambda out: host_tools.quantize("m.onnx", out, mode="fp16")),
    "tflite": (".tflite", lambda out: host_tools.convert("m.onnx", out, to="tflite")),
    "tensorrt": (".engine", lambda out: host_tools.convert("m.onnx", out, to="tensorrt")),
    "torchscript": (".pt", lambda out: host_tools.convert("m.onnx", out, to="torchscript")),
    "csv": (".csv", Benchmark(()).write_csv),
    "plot": (".png", Benchmark(()).plot),
    "hub": (".toml", lambda out: host_tools.init_hub(out, address="127.0.0.1:1")),
    "device": (".toml", lambda out: host_tools.add_device("cam-1", output=out)),
    "image": (".toml", lambda out: host_tools.create_join_token("cam", out, target="rpi")),
    "key": (".key", lambda out: host_tools.add_key("ci", out)),
}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(scaler(2))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(words, write, *arguments, **options):
    before = files()
    with pytest.raises(InputError, match=words):
        write(*arguments, **options)
    assert files() == before


def edit_text(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("command", WRITERS)
def test_no_command_replaces_a_file_of_another_kind_or_its_input(command):
    suffix, write = WRITERS[command]
    Path("names.txt").write_text("cat\ndog\n")
    Path(f"link{suffix}").symlink_to("names.txt")
    refused("exists, and", write, f"link{suffix}")
    Path(f"model{suffix}").symlink_to("m.onnx")
    refused("would change the input|exists, and", write, f"model{suffix}")


def test_inputs_are_spared_under_any_name():
    Path("sub").mkdir()
    os.link("m.onnx", "hard.onnx")
    for spelling in ("sub/../m.onnx", "hard.onnx", Path("m.onnx").absolute()):
        refused("change the input", WRITERS["quantize"][1], spelling)
    Path("names.edge").write_text("cat\n")
    refused("change the input", host_tools.build, "m.onnx", "names.edge", class_names="names.edge")
    Image.new("RGB", (2, 2)).save("photo.png")
    Path("sub/cat.png").symlink_to("../photo.png")
    refused("change the input", check_chart_path, Path("photo.png"), ["sub"])


def test_a_suffix_that_other_kinds_share_proves_nothing():
    with zipfile.ZipFile("best.pt", "w") as checkpoint:
        checkpoint.writestr("best/data.pkl", b"")
    refused("no TorchScript", WRITERS["torchscript"][1], "best.pt")
    Path("labels.csv").write_text("id,name\n0,cat\n")
    refused("no table", WRITERS["csv"][1], "labels.csv")
    Image.new("RGB", (2, 2)).save("photo.png")
    refused("no chart", WRITERS["plot"][1], "photo.png")


@pytest.mark.parametrize("command", ["edit", "csv", "hub", "device"])
def test_an_empty_file_and_an_earlier_result_are_replaced(command):
    Path("out").touch()
    for _ in range(2):
        WRITERS[command][1]("out")
        assert Path("out").stat().st_size


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_an_earlier_chart_may_be_replaced(suffix):
    from matplotlib.figure import Figure

    Figure(figsize=(1, 1)).savefig(f"chart{suffix}")
    refused("Nothing was measured", WRITERS["plot"][1], f"chart{suffix}")


def test_weights_that_another_model_reads_are_kept(monkeypatch):
    monkeypatch.setattr(saving, "MAX_EMBEDDED_BYTES", 0)

    def write(value):
        text = "g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
        weights = onnx.numpy_helper.from_array(np.full((64, 64), value, "f4"), "w")
        model.graph.initializer.append(weights)
        return host_tools.edit(model, "out.onnx", rename={"y": "z"}).weights.name

    def value_in(name):
        [weights] = onnx.load(name, format="protobuf").graph.initializer
        return onnx.numpy_helper.to_array(weights)[0, 0]

    assert [write(1), write(2)] == ["out.onnx.data"] * 2
    Path("copy.bak").write_bytes(Path("out.onnx").read_bytes())
    assert [write(3), write(4)] == ["out.onnx.2.data"] * 2
    Path("out.onnx").rename("kept.onnx")
    assert write(5) == "out.onnx.3.data"
    assert [value_in(name) for name in ("copy.bak", "kept.onnx", "out.onnx")] == [2, 4, 5]
    refused("no ONNX model", WRITERS["edit"][1], "out.onnx.data")


def test_configs_do_not_replace_each_other(tmp_path_factory, monkeypatch):
    host_tools.add_device("cam-1", output="cam.toml")
    refused("no config of this fleet's hub", WRITERS["hub"][1], "cam.toml")
    host_tools.init_hub("hub.toml", address=f"127.0.0.1:{free_port()}")
    refused("no config of 'cam-1'", WRITERS["device"][1], "hub.toml")
    edit_text("cam.toml", "device_key =", "join_token =")
    refused("no config of 'cam-1'", WRITERS["device"][1], "cam.toml")
    monkeypatch.setenv("EDGE_HOME", str(tmp_path_factory.mktemp("other")))
    refused("no config of this fleet's hub", WRITERS["hub"][1], "hub.toml")


def test_a_wheel_from_elsewhere_is_kept():
    zipfile.ZipFile(WHEEL_NAME, "w").close()
    refused("no wheel", WRITERS["device"][1], "cam.toml")
    refused("no wheel", WRITERS["image"][1], "cam.toml")


def test_a_hub_keeps_its_edits_and_follows_the_fleet():
    Fleet.open().set_broker(Broker("mqtt://127.0.0.1:1"))
    host_tools.init_hub("hub.toml", max_disk="30GB")
    edit_text("hub.toml", "[broker]", '# Ask Kim.\n[broker]\nUsername = "hub"\npassword = "own"')
    edit_text("hub.toml", "127.0.0.1:1", "localhost:1")
    os.utime("hub.toml", (Path("hub.toml").stat().st_mtime + 0.02,) * 2)
    edited = Path("hub.toml").read_text()
    assert "max_disk, broker.url, broker.username" in host_tools.init_hub("hub.toml").notes[0]
    assert Path("hub.toml").read_text() == edited

    os.utime("hub.toml", (0, 0))
    Fleet.open().set_broker(Broker("mqtt://127.0.0.1:2", username="owner", password="sesame"))
    host_tools.init_hub("hub.toml", max_disk="50GB")
    config = read_hub_config(Path("hub.toml"))
    assert config.broker == Broker("mqtt://127.0.0.1:2", username="hub", password="own")
    assert config.max_disk == "50GB" and "# Ask Kim." in Path("hub.toml").read_text()


def test_a_hub_that_runs_mosquitto_gets_new_certificates_and_keeps_the_rest():
    Fleet.open().set_broker(Broker("mqtt://127.0.0.1:1"))
    path = host_tools.init_hub("hub.toml").config
    host_tools.init_hub(path, address="127.0.0.1:2", listen="127.0.0.1:3")
    edit_text(path, "[mosquitto]", '[mosquitto]\nprogram = "/opt/mosquitto"')
    before = read_hub_config(path)
    host_tools.init_hub(path)
    after = read_hub_config(path)
    assert (after.mosquitto.program, after.mosquitto.port) == ("/opt/mosquitto", 3)
    assert after.broker.private_key != before.broker.private_key
    assert after.mosquitto.stewards != before.mosquitto.stewards


def test_a_device_keeps_its_edits_and_takes_a_new_login():
    Fleet.open().set_broker(Broker(f"mqtt://127.0.0.1:{free_port()}"))
    host_tools.add_device("cam-1", output="cam.toml")
    edit_text("cam.toml", "call_timeout = 120", 'call_timeout = 9  # Quick.\nhttp = "127.0.0.1:80"')
    edit_text("cam.toml", "\n[broker]", '\n[broker]\nusername = "cam"\nkeepalive = 30')
    edited = Path("cam.toml").read_text()
    host_tools.add_device("cam-1", output="cam.toml")
    assert Path("cam.toml").read_text() == edited
    host_tools.add_device("cam-1", output="cam.toml", credentials=Credentials("new", "secret"))
    config = read_config(Path("cam.toml"))
    assert (config.call_timeout, config.http, config.broker.keepalive) == (9, "127.0.0.1:80", 30)
    assert (config.broker.username, config.broker.password) == ("new", "secret")
