"""CPU quotas, from the files that the kernel shows to services and containers."""

import os
from functools import partial

import pytest

import sdk
from sdk.bench.stopwatch import check_threads
from sdk.hardware import cpus, load
from sdk.store.reader import Store
from tests.bundles import install

V2 = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
CPUSET = "39 36 0:35 / /set rw - cgroup cgroup rw,cpuset"


def v1(top="/", folder="/cpu"):
    return f"37 36 0:33 {top} {folder} ro master:9 - cgroup cgroup rw,cpu,cpuacct"


def cfs(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(groups, mounts, files):
        own = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        for name, text in {**own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


CASES = {
    "no cgroups": ("", "", {}, 8),
    "no quota": ("0::/a", V2, {"cg/a/cpu.max": "max 100000"}, 8),
    "a container": ("0::/", V2, {"cg/cpu.max": "200000 100000"}, 2),
    "part of a core": ("0::/", V2, {"cg/cpu.max": "10000 100000"}, 1),
    "rounded up": ("0::/", V2, {"cg/cpu.max": "125000 50000"}, 3),
    "over the affinity": ("0::/", V2, {"cg/cpu.max": "1600000 100000"}, 8),
    "a tighter parent": (
        "0::/a/b:c/d",
        V2,
        {"cg/a/b:c/cpu.max": "300000 100000", "cg/a/b:c/d/cpu.max": "500000 100000"},
        3,
    ),
    "a sibling": ("0::/app", V2, {"cg/agent/cpu.max": "100000 100000"}, 8),
    "outside the namespace": ("0::/../a", V2, {"cg/cpu.max": "100000 100000"}, 8),
    "nonsense": ("0::/\nx", f"{V2}\n1 2", {"cg/cpu.max": "5 0"}, 8),
    "v1 without a quota": ("1:cpu,cpuacct:/", v1(), cfs("cpu", -1), 8),
    "v1 beside v2": (
        "3:cpu,cpuacct:/a/b\n2:cpuset:/other\n0::/a/b",
        "\n".join([CPUSET, V2, v1()]),
        {**cfs("cpu/a", 400000), **cfs("cpu/a/b", -1), **cfs("cpu/other", 100000)},
        4,
    ),
    "a v1 container": ("1:cpu,cpuacct:/docker/1", v1("/docker/1"), cfs("cpu", 200000), 2),
    "another's mount": ("1:cpu,cpuacct:/docker/12", v1("/docker/1"), cfs("cpu", 200000), 8),
    "escapes": (r"1:cpu:/a\x2db", v1(r"/a\134x2db", r"/c\040g"), cfs("c g", 200000), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_smallest_quota_limits_the_cores(system, case):
    *files, cores = CASES[case]
    assert cpus.allowed_cpus(system(*files)) == cores


def test_an_app_takes_no_more_threads_than_its_own_quota(system, tmp_path, monkeypatch):
    root = system(*CASES["a container"][:3])
    monkeypatch.setattr("sdk.store.reader.allowed_cpus", partial(cpus.allowed_cpus, root))
    manifest = (store := Store(tmp_path / "store")).manifest(install(store.root, 2))
    run_with = partial(store.runner_config, manifest, "onnx-fp32", "onnxruntime", "cpu")
    assert [run_with(raced, {}).threads for raced in (1, 2, 8)] == [1, 2, 2]


def test_a_quota_hides_no_idle_core_and_refuses_no_stated_count(system, monkeypatch):
    monkeypatch.setattr(cpus, "_cpu_groups", lambda _: [system(*CASES["a container"][:3]) / "cg"])
    assert cpus.allowed_cpus() == 2
    monkeypatch.setattr(load, "_busy_seconds", lambda: 4 * load.time.monotonic())
    assert load.SpareTime().is_left()
    check_threads(8)
    with pytest.raises(sdk.InputError, match="the 8 cores"):
        check_threads(9)
