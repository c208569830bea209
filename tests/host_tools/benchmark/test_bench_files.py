"""`edge bench FILE` on this computer, and what becomes of the results."""

import csv
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from host_tools.benchmark.bench import bench
from host_tools.benchmark.results import BenchRun
from host_tools.benchmark.runs import Benchmark, bench_history
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.input_shapes import ONLY_INPUT
from sdk.bench.results import Timing
from sdk.errors import EdgeError, InputError
from sdk.limits import MAX_BENCH_INPUT_BYTES, MAX_BENCH_PANELS
from tests.bundles import Keys, scaler
from tests.doubles import jetson
from tests.tools import ROOT, edge, edge_json, missing

FIXTURES = ROOT / "sdk/checks/models"
BRIEF = 0.01


def onnx_file(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), path)
    return path


@pytest.fixture
def model(tmp_path):
    (tmp_path / "scaler.onnx").write_bytes(scaler(2))
    return tmp_path / "scaler.onnx"


def texts_of(svg):
    return {"".join(each.itertext()) for each in ElementTree.parse(svg).iterfind(".//{*}text")}


def test_a_sweep_is_printed_written_drawn_and_kept(model, tmp_path):
    table, chart = tmp_path / "out.csv", tmp_path / "out.svg"
    sweep = ["--batch", "1,64", "--threads", 1, "--threads", 999, "--seconds", BRIEF]
    [run] = edge_json("bench", model, *sweep, "--csv", table, "--plot", chart)["runs"]
    assert (run["model"], run["device"], run["inputs"]) == ("scaler.onnx", "local", "synthetic")
    assert [(row["threads"], row["batch"], row["state"]) for row in run["timings"]] == [
        (1, 1, "measured"),
        (1, 64, "measured"),
        (999, 1, "skipped"),
        (999, 64, "skipped"),
    ]
    for row in run["timings"][:2]:
        figures = [row[f"{name}_ms"] for name in ("min", "p50", "p95", "p99", "max")]
        assert figures == sorted(figures)
        per_second = 1000 * row["batch"] / row["mean_ms"]
        assert row["samples_per_second"] == pytest.approx(per_second, rel=0.01)
        assert min(row["load_ms"], row["peak_memory_bytes"], figures[0]) > 0
    with table.open(newline="") as file:
        assert [line["p50_ms"] for line in csv.DictReader(file)][:3] == [
            *(str(row["p50_ms"]) for row in run["timings"][:2]),
            "",
        ]
    assert "scaler.onnx, onnxruntime/cpu, 1 thread" in texts_of(chart)

    assert edge_json("bench", "--history")["runs"] == [run]
    assert "at batch 1, 64: skipped: 999 threads" in edge("bench", model, "--history").stdout
    assert not bench_history("other").runs
    assert not bench_history(devices=["cam-1"]).runs


def test_each_row_has_the_peak_memory_of_its_own_batch(tmp_path):
    wide = onnx_file(
        tmp_path / "w.onnx", "g (float[N,65536] x) => (float[N,65536] y) {y = Relu(x)}"
    )
    [run] = bench(wide, batches=[128, 1], threads=[1], seconds=BRIEF).runs
    large, small = (row.peak_memory_bytes for row in run.timings)
    assert large - small > 128 * 65536 * 4


def test_a_batch_that_the_model_cannot_take_is_a_row(tmp_path):
    fixed = onnx_file(tmp_path / "fixed.onnx", "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    result = bench(fixed, batches=[1, 2], seconds=BRIEF)
    assert [row.state for row in result.runs[0].timings] == ["measured", "skipped"]
    assert "fixed batch size" in result.runs[0].timings[1].reason
    assert result.succeeded

    inside = onnx_file(
        tmp_path / "inside.onnx",
        "g (float[N,4] x) => (float[4] y) <int64[1] s = {4}> { y = Reshape(x, s) }",
    )
    result = bench(inside, batches=[2, 1], seconds=BRIEF)
    assert [row.state for row in result.runs[0].timings] == ["failed", "measured"]
    assert not result.succeeded


def test_the_users_samples_and_shapes_reach_the_model(tmp_path):
    seen = []
    free = onnx_file(tmp_path / "free.onnx", "g (float[N,L] x) => (float[N,L] y) { y = Relu(x) }")
    spy = {"spy": lambda x: seen.append(x) if not seen else None}
    samples = {"x": np.full((3, 5), 7, np.float32)}
    [run] = bench(free, samples=samples, batches=[2], seconds=BRIEF, beside=spy).runs
    assert (run.inputs, seen.pop().tolist()) == ("samples", [[7] * 5] * 2)
    [run] = bench(free, shapes={ONLY_INPUT: (3, 9)}, seconds=BRIEF, beside=spy).runs
    assert (seen.pop().shape, [row.batch for row in run.measured]) == ((3, 9), [3, 3])


def test_every_variant_of_a_bundle_gets_a_row_even_a_broken_one(tmp_path):
    variants = {"onnx-fp32": scaler(2), "onnx-int8": b"\x08garbage", "future-int4": b"?"}
    bundle = Keys().bundle(tmp_path / "scaler.edge", 2, variants=variants)
    [run] = bench(bundle, seconds=BRIEF).runs
    states = {row.variant: row.state for row in run.timings}
    assert states == {"onnx-fp32": "measured", "onnx-int8": "failed", "future-int4": "unavailable"}
    assert run.inputs == "golden"


def test_a_runtime_that_crashes_is_a_row(model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def crash(event, arguments):\n"
        "    if event == 'open' and 'oom_score_adj' in str(arguments[0]):\n"
        "        os.abort()\n"
        "sys.addaudithook(crash)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    [row] = bench(model, seconds=BRIEF).runs[0].timings
    assert (row.state, "SIGABRT" in row.reason) == ("failed", True)


def test_a_tflite_file():
    [row] = bench(FIXTURES / "pair.int8.tflite", seconds=BRIEF).runs[0].timings
    assert (row.state, row.runs_on) == ("measured", "litert/cpu")


@pytest.mark.full
def test_an_onnx_file_runs_on_every_provider(model, monkeypatch):
    for name, value in jetson.environment(ort_providers=True, favour_fp16=False).items():
        monkeypatch.setenv(name, value)
    [run] = bench(model, batches=[32], seconds=BRIEF).runs
    assert {row.runs_on: row.reason for row in run.timings} == dict.fromkeys(
        ["onnxruntime/cpu", "onnxruntime/cuda", "onnxruntime/tensorrt", "tensorrt"]
    )


def test_a_module_is_timed_beside_the_model_and_left_as_it_was(model, tmp_path):
    try:
        import torch
    except ImportError:
        missing("torch")
    module, threads = torch.nn.BatchNorm1d(4), torch.get_num_threads()
    beside = {"PyTorch": module, "broken": lambda x: 1 / 0}
    result = bench(model, batches=[2], threads=[1], seconds=BRIEF, beside=beside)
    rows = {row.variant: row for row in result.runs[0].timings}
    assert (rows["PyTorch"].state, rows["PyTorch"].runs_on) == ("measured", "torch/cpu")
    assert (rows["broken"].state, "ZeroDivision" in rows["broken"].reason) == ("failed", True)
    assert (module.training, module.num_batches_tracked, torch.get_num_threads()) == (
        True,
        0,
        threads,
    )
    result.plot(tmp_path / "both.svg")
    assert "PyTorch, torch/cpu, 1 thread" in texts_of(tmp_path / "both.svg")


@pytest.mark.full
def test_a_torchscript_file():
    shapes = dict.fromkeys("ab", (1, 8))
    [row] = bench(FIXTURES / "pair.pt", shapes=shapes, batches=[3], seconds=BRIEF).runs[0].timings
    assert (row.state, row.runs_on, row.batch) == ("measured", "torch/cpu", 3)


def one_run(name):
    timing = Timing(variant=name, batch=1, state="measured", p50_ms=1.0, p95_ms=2.0)
    about = {"version": "0", "device": "local", "inputs": "golden", "shapes": {ONLY_INPUT: (1, 4)}}
    return BenchRun(model=name, timings=(timing,), **about)


def test_the_csv_keeps_its_columns_and_gains_new_ones_only_at_the_end(tmp_path):
    Benchmark((one_run("m"),)).write_csv(tmp_path / "out.csv")
    heading, line = (tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()
    assert heading.startswith(
        "model,version,device,time,inputs,shapes,variant,runtime,provider,threads,batch,state,"
        "reason,deployed,calls,mean_ms,min_ms,max_ms,p50_ms,p95_ms,p99_ms,samples_per_second,"
        "load_ms,peak_memory_bytes,graph_share,under_load,temperature_c,throttled,power_w,"
        "power_mode,timed_on"
    )
    assert ",golden,1x4,m,,,,1,measured,,false," in line


def test_too_many_runs_for_a_chart_and_a_damaged_one_are_explained(tmp_path):
    with pytest.raises(InputError, match="up to 12"):
        Benchmark((one_run("m"),) * (MAX_BENCH_PANELS + 1)).plot(tmp_path / "out.svg")
    with open_history(Fleet.open()) as history:
        history.keep_benchmark("m", "local", "{")
    with pytest.raises(EdgeError, match=r"history\.sqlite is damaged"):
        bench_history()


def test_noise_beyond_the_limit_is_refused_before_it_is_made(tmp_path):
    wide = onnx_file(tmp_path / "w.onnx", "g (double[L] x) => (double[L] y) { y = Neg(x) }")
    with pytest.raises(InputError, match="limit of 1 GiB"):
        bench(wide, shapes={"x": (MAX_BENCH_INPUT_BYTES // 8 + 1,)})


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", '_a,"b"\n$\\frac{$ <i>模型'])
def test_names_stay_text(name, tmp_path):
    result = Benchmark((one_run(name),))
    result.write_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        [line] = csv.DictReader(file)
    assert line["model"] == line["variant"] == "'" * (name[0] in "=@") + name
    result.plot(tmp_path / "out.svg")
    assert name.replace("\n", " ") in texts_of(tmp_path / "out.svg")


def test_bad_input_is_refused_before_anything_is_timed(model, tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    shutil.copy(FIXTURES / "pair.pt", tmp_path)
    for what, options, words in [
        (tmp_path / "absent.onnx", {}, "no file"),
        (tmp_path / "broken.onnx", {}, "edge inspect"),
        (tmp_path / "pair.pt", {"devices": ["local"]}, "cannot be sent"),
        ("a b", {}, "cannot name a model"),
        ("deployed", {"samples": "x.npz"}, "golden inputs"),
        (model, {"shapes": {"z": (1, 4)}}, "no input 'z'"),
        (model, {"shapes": {"x": (1, 5)}}, "does not fit"),
        (model, {"batches": 4}, "as lists"),
        (model, {"target": "jetson"}, "No jetson device"),
        (model, {"beside": [print]}, "names and callables"),
        (model, {"batch": [4]}, "no option 'batch'"),
    ]:
        with pytest.raises(InputError, match=words):
            bench(what, **options)
    for arguments in (["--batch", "1,x"], ["--plot", "a.gif"], ["--csv", model], ["--last", 2]):
        edge("bench", model, *arguments, status=2, cwd=tmp_path)
    assert not bench_history().runs
