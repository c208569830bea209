import os
import subprocess
import sys

import msgspec
import pytest

from sdk.hardware import fixes
from sdk.hardware.board import Board, read_board
from sdk.hardware.sensors import Sensors, read_sensors
from tests.tools import ROOT

THERMAL, RAILS = "sys/class/thermal", "sys/bus/i2c/devices/1-0040/hwmon/hwmon1"


def lay(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def rails(**milliamps):
    files = {}
    for channel, (label, current) in enumerate(milliamps.items(), 1):
        files[f"{RAILS}/in{channel}_label"] = f"{label}\n"
        files[f"{RAILS}/in{channel}_input"] = "5000\n"
        files[f"{RAILS}/curr{channel}_input"] = f"{current}\n"
    return files


@pytest.mark.parametrize(
    ("l4t", "jetpack"),
    [("35 3.1", "5.1"), ("36 4.0", "6.1"), ("36 4.3", "6.2"), ("39 9.0", "7"), ("50 1.0", None)],
)
def test_a_jetson_tells_its_jetpack(tmp_path, l4t, jetpack):
    line = "# R{} (release), REVISION: {}, GCID: 1, BOARD: generic\n".format(*l4t.split())
    board = read_board(lay(tmp_path, {"etc/nv_tegra_release": line}))
    assert (board.kind, board.jetpack) == ("jetson", jetpack)


def test_a_jetson_without_the_name_or_the_release_file(tmp_path):
    files = {
        "proc/device-tree/model": "NVIDIA Orin Nano Developer Kit\0",
        "proc/device-tree/compatible": "nvidia,p3768-0000\0nvidia,tegra234\0",
        "var/lib/dpkg/status": "Package: a\nVersion: 35.1.0\n\n"
        "Package: nvidia-l4t-core\nStatus: install ok installed\nVersion: 36.3.0-2024\n",
    }
    board = read_board(lay(tmp_path, files))
    assert (board.kind, board.jetpack) == ("jetson", "6.0")
    assert board.model == "NVIDIA Orin Nano Developer Kit"


def test_a_pi_tells_the_features_that_matter(tmp_path):
    files = {
        "proc/cpuinfo": "Features\t: fp asimd crc32 asimddp\nModel\t\t: Raspberry Pi 5 Model B\n",
        "proc/meminfo": "MemTotal:        4000 kB\n",
        "etc/os-release": 'PRETTY_NAME="Debian GNU/Linux 13 (trixie)"\n',
    }
    board = read_board(lay(tmp_path, files))
    assert (board.kind, board.features, board.memory_bytes) == (
        "rpi",
        ("asimd", "asimddp"),
        4096000,
    )
    assert board.os == "Debian GNU/Linux 13 (trixie)"
    assert msgspec.json.decode(msgspec.json.encode(board), type=Board) == board


def test_a_computer_that_tells_nothing(tmp_path):
    assert (read_board(tmp_path).kind, read_sensors(tmp_path)) == ("other", Sensors())


def test_a_jetsons_false_and_sleeping_sensors_are_passed_over(tmp_path):
    zones = [("PMIC-Die", "100000"), ("gpu-thermal", "-256000"), ("cpu-thermal", "48312")]
    files = {f"{THERMAL}/thermal_zone9/type": "soc0-thermal"}
    for index, (kind, reading) in enumerate(zones):
        files[f"{THERMAL}/thermal_zone{index}/type"] = f"{kind}\n"
        files[f"{THERMAL}/thermal_zone{index}/temp"] = f"{reading}\n"
    for index, (kind, state) in enumerate([("pwm-fan", "2"), ("cpufreq-cpu0", "0")]):
        files[f"{THERMAL}/cooling_device{index}/type"] = kind
        files[f"{THERMAL}/cooling_device{index}/cur_state"] = state
    files["var/lib/nvpmodel/status"] = "pmode:0002"
    files["etc/nvpmodel.conf"] = "# < POWER_MODEL ID=2 NAME=x >\n< POWER_MODEL ID=2 NAME=15W >\n"
    lay(tmp_path, {**files, **rails(VDD_IN=1200, VDD_SOC=300)})
    os.mkfifo(sleeping := tmp_path / THERMAL / "thermal_zone9/temp")
    with sleeping.open("rb+", buffering=0):  # A read now gives EAGAIN, as an idle Orin sensor does.
        assert read_sensors(tmp_path) == Sensors(48.3, False, 6.0, "15W")
    lay(tmp_path, {f"{THERMAL}/cooling_device1/cur_state": "3"})
    assert read_sensors(tmp_path).throttled


def test_rails_add_up_where_there_is_no_total(tmp_path):
    assert read_sensors(lay(tmp_path, rails(VDD_GPU_SOC=600, NC=900, VDD_CPU_CV=200))).power_w == 4


def test_a_thor_gives_the_power_at_its_input(tmp_path):
    monitor = "sys/bus/i2c/devices/2-0044/hwmon/hwmon5"
    files = {f"{monitor}/label": "VIN\n", f"{monitor}/power1_input": "41250000\n"}
    lay(tmp_path, {**files, **rails(VDD_GPU=600, VDD_CPU_SOC_MSS=900)})
    assert read_sensors(tmp_path).power_w == 41.25


@pytest.mark.parametrize(("flags", "now"), [("50005", True), ("50000", False)])
def test_a_pi_tells_whether_it_is_throttled_now(tmp_path, flags, now):
    lay(tmp_path, {"usr/bin/vcgencmd": f"#!/bin/sh\necho throttled=0x{flags}\n"})
    (tmp_path / "usr/bin/vcgencmd").chmod(0o755)
    # The kernel deprecates this file, so it must not decide the answer.
    lay(tmp_path, {"sys/devices/platform/soc/soc:firmware/get_throttled": str(int(not now))})
    assert read_sensors(tmp_path).throttled is now


@pytest.mark.parametrize(
    ("low_voltage", "millidegrees", "now"), [(0, 79000, False), (1, 50000, True), (0, 81000, True)]
)
def test_a_pi_without_vcgencmd_tells_by_voltage_and_heat(tmp_path, low_voltage, millidegrees, now):
    files = {
        "sys/class/hwmon/hwmon1/name": "rpi_volt\n",
        "sys/class/hwmon/hwmon1/in0_lcrit_alarm": f"{low_voltage}\n",
        f"{THERMAL}/thermal_zone0/type": "cpu-thermal\n",
        f"{THERMAL}/thermal_zone0/temp": f"{millidegrees}\n",
    }
    assert read_sensors(lay(tmp_path, files)).throttled is now


@pytest.mark.parametrize(
    ("millidegrees", "expected"),
    [(60300, Sensors(60.3, False)), (86300, Sensors(86.3, True)), (-89700, Sensors(None, False))],
)
def test_an_edge_tpu_tells_its_heat(tmp_path, millidegrees, expected):
    card = "sys/class/apex/apex_0"
    files = {f"{card}/temp": f"{millidegrees}\n", f"{card}/trip_point0_temp": "84800\n"}
    assert read_sensors(lay(tmp_path, files)) == expected


def test_fixes_fit_the_jetpack(tmp_path):
    board = Board(kind="jetson", jetpack="6.2")
    assert " install 'cuda-python==12.6.*'" in fixes.install_cuda_python(board)
    assert "JetPack 6.2" in fixes.install_onnxruntime_gpu(board)
    assert fixes.install_tensorrt(board, tmp_path) == "sudo apt install python3-libnvinfer"
    (tmp_path / "usr/lib/python3.10/dist-packages/tensorrt").mkdir(parents=True)
    fix = fixes.install_tensorrt(board, tmp_path)
    assert fix.startswith("/usr/bin/python3.10 -m venv --system-site-packages ")


def test_the_supervisor_can_import_it_without_numpy():
    code = "import sys, sdk.hardware.board, sdk.hardware.sensors; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
