"""Which wheels a device is sent. pip reads a folder, and never an index."""

import pytest
from packaging.requirements import Requirement

from host_tools.upgrade.resolution import NeedsEnrolmentError, lacking_wheels
from host_tools.upgrade.wheels import Platform, WheelSource, read_wheel
from sdk.errors import EdgeError, InputError
from tests.wheels import write_wheel

JETPACK_5 = Platform("3.8.10", "aarch64", "2.31")


def resolve(folder, *requires, has=None, **options):
    """Resolve from `folder`, whose wheels all fit the device. The tests of pip come last."""

    def fetch(requirement, _):
        need, wheels = Requirement(requirement), map(read_wheel, folder.glob("*.whl"))
        fitting = [it for it in wheels if it.name == need.name and it.version in need.specifier]
        return max(fitting, key=lambda each: each.version)

    agent = read_wheel(write_wheel(folder, "edgeship", "9.0", *requires))
    found = lacking_wheels(agent, JETPACK_5, has or {}, fetch, **options)
    return [f"{each.name} {each.version}" for each in found]


def test_only_what_is_absent_or_too_old_is_sent_with_what_that_needs(tmp_path):
    write_wheel(tmp_path, "kept", "5")
    write_wheel(tmp_path, "old", "2", "Its_Helper[fast]", "kept")
    write_wheel(tmp_path, "its-helper", "1", "speed; extra == 'fast'", "docs; extra == 'docs'")
    write_wheel(tmp_path, "speed", "1", "old")
    found = resolve(tmp_path, "kept>=1", "old>=2", has={"kept": "1", "old": "1"})
    assert found == ["its-helper 1", "old 2", "speed 1"]


def test_markers_are_read_as_the_device_and_extras_only_if_it_uses_them(tmp_path):
    requires = {
        "tomli": "python_version < '3.11'",
        "arm": "platform_machine == 'aarch64' and sys_platform == 'linux'",
        "intel": "platform_machine == 'x86_64'",
        "recent": "python_full_version >= '3.9'",
        "server": "extra == 'http'",
        "onnx": "extra == 'host'",
    }
    lines = [f"{name}; {marker}" for name, marker in requires.items()]
    for name in requires:
        write_wheel(tmp_path, name, "1")
    assert resolve(tmp_path, *lines) == ["arm 1", "tomli 1"]
    assert resolve(tmp_path, *lines, extras=("http",)) == ["arm 1", "server 1", "tomli 1"]


def test_a_later_limit_replaces_an_earlier_choice_and_drops_what_that_needed(tmp_path):
    write_wheel(tmp_path, "a", "1")
    write_wheel(tmp_path, "a", "2", "extra-weight")
    write_wheel(tmp_path, "extra-weight", "1")
    write_wheel(tmp_path, "b", "1", "a<2")
    assert resolve(tmp_path, "a", "b") == ["a 1", "b 1"]


def test_a_boards_runtime_and_numpy_are_never_replaced(tmp_path):
    jetson = {"numpy": "1.17.4", "onnxruntime-gpu": "1.16.0"}
    write_wheel(tmp_path, "numpy", "2.0")
    write_wheel(tmp_path, "onnxruntime", "1.20")
    write_wheel(tmp_path, "maths", "1", "numpy>=1.17")
    write_wheel(tmp_path, "maths", "2", "numpy>=2")
    assert resolve(tmp_path, "onnxruntime>=1.16", "maths", has=jetson) == ["maths 1"]
    with pytest.raises(NeedsEnrolmentError, match=r"needs numpy>=2, and it has numpy 1\.17\.4"):
        resolve(tmp_path, "numpy>=2", has=jetson)
    with pytest.raises(NeedsEnrolmentError, match=r"it has onnxruntime-gpu 1\.16\.0"):
        resolve(tmp_path, "onnxruntime>=1.20", has=jetson)


def test_an_agent_for_a_newer_python_is_refused(tmp_path):
    agent = read_wheel(write_wheel(tmp_path, "edgeship", "9.0", python=">=3.10"))
    with pytest.raises(NeedsEnrolmentError, match=r"needs Python >=3\.10, and it has 3\.8\.10"):
        lacking_wheels(agent, JETPACK_5, {}, None)


def test_pip_picks_for_the_devices_python_processor_and_glibc(tmp_path):
    folder = tmp_path / "my wheels"
    fitting = write_wheel(folder, "fast", "1", tag="cp37-abi3-manylinux2014_aarch64")
    write_wheel(folder, "fast", "2", tag="cp38-cp38-manylinux_2_34_aarch64")
    write_wheel(folder, "fast", "3", tag="cp311-cp311-manylinux_2_17_aarch64")
    write_wheel(folder, "fast", "4", tag="cp38-cp38-manylinux_2_17_x86_64")
    write_wheel(folder, "fast", "5", python=">=3.9")
    source = WheelSource(tmp_path, [folder])
    assert source.fetch("fast", JETPACK_5).path.name == fitting.name
    with pytest.raises(EdgeError, match=r"No wheel of fast>1 .* 3\.8\.10 on aarch64 .* --wheels"):
        source.fetch("fast>1", JETPACK_5)


def test_a_cut_or_renamed_wheel_is_named(tmp_path):
    path = write_wheel(tmp_path, "edgeship", "9.0")
    (tmp_path / "agent.whl").write_bytes(path.read_bytes())
    path.write_bytes(path.read_bytes()[:100])
    for each in (path, tmp_path / "agent.whl"):
        with pytest.raises(InputError, match=f"{each.name} is not a whole wheel"):
            read_wheel(each)
