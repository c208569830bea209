"""What every runner must do, on real hardware or a double.

A check may crash its process, so series.py calls it in a child. Each variant needs an entry in
models/pair.json, which tests/fixtures/runners/make.py writes with the models.
"""

from __future__ import annotations

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Callable, Mapping

import msgspec
import numpy as np
from msgspec.structs import replace

from sdk.checks import compiled
from sdk.errors import EdgeError
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.backends import Backend, open_runner
from sdk.runtimes.runner import RunnerConfig

MODELS = Path(__file__).with_name("models")
ROWS = dict(np.load(MODELS / "pair.npz"))
# Outputs reach about 2, and two rows differ by about 1.
TOLERANCE = {"fp32": 2e-3, "fp16": 1e-2, "bf16": 4e-2, "int8": 6e-2}

Check = Callable[[RunnerConfig], None]


def prepare(
    backend: Backend, variant: str, folder: Path, packed: Mapping[str, bytes]
) -> tuple[RunnerConfig, list[str]]:
    """Put the variant's test model in `folder`. Return it, and the names of its checks."""
    folder.mkdir(parents=True, exist_ok=True)
    file = compiled.unpack(packed, folder / "compiled") if variant == compiled.VARIANT else None
    names = [check.__name__ for check in checks(backend, variant)]
    return pair_config(backend, variant, folder, file), names


def checks(backend: Backend, variant: str) -> list[Check]:
    keeping = [the_kept_graph_serves_in_place_of_the_file] if backend.caches_graph else []
    return [*_FOR_ALL, *_FOR_ONE.get(variant, ()), *keeping]


def pair_config(
    backend: Backend, variant: str, folder: Path, file: Path | None = None
) -> RunnerConfig:
    """The test model in that variant, under a name without an extension, as in a store."""
    entry = json.loads((MODELS / "pair.json").read_text())[variant]
    file = file or MODELS / entry["path"]
    if file.name == "pair.int8.onnx" and "openvino" in (backend.runtime, backend.provider):
        file = MODELS / "pair.int7.onnx"  # It has no setting against saturation: see below.
    folder.mkdir(parents=True, exist_ok=True)
    if weights := entry.pop("weights", None):  # The second file of a format that has two.
        shutil.copy(MODELS / weights, folder / f"model{Path(weights).suffix}")
    entry.update(
        path=str(shutil.copy(file, folder / "model")),
        runtime=backend.runtime,
        provider=backend.provider,
        threads=1,
        # The int8 files have full-range weights, whose products saturate on x86 without VNNI.
        settings={"session.x64quantprecision": "1"} if backend.runtime == "onnxruntime" else {},
        cache=str(folder / "cache"),
        example_shapes={"b": [[1, 8]], "a": [[1, 8]]},
    )
    inputs, outputs = (
        tuple(TensorSpec(name, "float32", ("N", 8)) for name in names) for names in ("ba", "zm")
    )
    return replace(msgspec.convert(entry, RunnerConfig), inputs=inputs, outputs=outputs)


def feeds(start: int, stop: int) -> Tensors:
    return {name: ROWS[name][start:stop].copy() for name in "ab"}


def expect(config: RunnerConfig, outputs: Tensors, start: int, stop: int) -> None:
    assert list(outputs) == [spec.name for spec in config.outputs], f"outputs {list(outputs)}"
    for name, array in outputs.items():
        assert array.dtype == np.float32 and array.shape == (stop - start, 8), (name, array.shape)
        wanted = ROWS[name][start:stop]
        np.testing.assert_allclose(array, wanted, atol=TOLERANCE[config.precision], err_msg=name)


def answers_by_name_for_any_batch(config: RunnerConfig) -> None:
    with closing(open_runner(config)) as runner:
        assert (runner.inputs, runner.outputs) == (config.inputs, config.outputs)
        for start, stop in ((0, 1), (1, 4), (4, 12), (12, 13)):
            expect(config, runner.run(feeds(start, stop)), start, stop)


def the_caller_owns_its_arrays(config: RunnerConfig) -> None:
    with closing(open_runner(config)) as runner:
        given = feeds(0, 1)
        for array in given.values():
            array.flags.writeable = False
        first, second = runner.run(given), runner.run(feeds(1, 2))
        arrays = [*given.values(), *first.values(), *second.values()]
        for index, array in enumerate(arrays):
            assert not any(np.shares_memory(array, other) for other in arrays[:index])
        for array in second.values():
            array[...] = 99
        expect(config, runner.run(feeds(1, 2)), 1, 2)
    expect(config, first, 0, 1)


def each_thread_gets_its_own_answer(config: RunnerConfig) -> None:
    spans = [(start % 28, start % 28 + 1 + start % 3) for start in range(160)]
    with closing(open_runner(config)) as runner, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda span: runner.run(feeds(*span)), spans))
    for span, outputs in zip(spans, results):
        expect(config, outputs, *span)


def an_app_loads_what_the_race_left(config: RunnerConfig) -> None:
    open_runner(config).close()
    before = _cached(config)
    # TorchScript knows its outputs only by their places.
    fewer = config.outputs if config.runtime == "torch" else config.outputs[1:]
    app = replace(config, outputs=fewer, may_compile=False)
    with closing(open_runner(app)) as runner:
        expect(app, runner.run(feeds(0, 2)), 0, 2)
    assert _cached(config) == before, "the app wrote to the cache"


def the_kept_graph_serves_in_place_of_the_file(config: RunnerConfig) -> None:
    for shapes in (config.example_shapes, {}):
        open_runner(replace(config, example_shapes=shapes, cached_graph="write")).close()
    before = _cached(config)
    with closing(open_runner(replace(config, path=f"{config.path}-absent"))) as runner:
        for start, stop in ((0, 1), (1, 4)):
            expect(config, runner.run(feeds(start, stop)), start, stop)
        assert runner.slow_start is None, runner.slow_start
    assert _cached(config) == before, "the app wrote to the cache"


def the_provider_takes_the_graph(config: RunnerConfig) -> None:
    with closing(open_runner(config)) as runner:
        share = runner.graph_share(feeds(0, 1))
    if config.provider == "xnnpack":  # It has only some operators.
        assert share is not None and 0 <= share <= 1, f"it took {share}"
    else:
        assert share == 1 or (share is None and config.provider == "edgetpu"), f"it took {share}"


def a_damaged_file_is_an_error(config: RunnerConfig) -> None:
    data, damaged = Path(config.path).read_bytes(), Path(f"{config.path}-damaged")
    damaged.write_bytes(data[: len(data) // 2])
    try:
        open_runner(replace(config, path=str(damaged)))
    except EdgeError:
        return
    raise AssertionError("half a file was loaded")


def sizes_may_depend_on_int64_values(config: RunnerConfig) -> None:
    inputs = (TensorSpec("ids", "int64", ("N", "T")),)
    outputs = (TensorSpec("twice", "int64", ("N", "T")), TensorSpec("found", "int64", (2, "K")))
    tokens = replace(_other(config, "tokens", inputs, outputs), example_shapes={"ids": ((1, 4),)})
    with closing(open_runner(tokens)) as runner:
        calls = ([[0, 5, 0, 7]], [[0]], [list(range(40))] * 2, [[3, 0]])
        # Both are int64, and a runtime may know only one of them.
        for rows, dtype in zip(calls, (np.longlong, np.int64) * 2):
            ids = np.array(rows, dtype)
            twice, found = runner.run({"ids": ids}).values()
            assert twice.dtype == found.dtype == np.int64
            assert twice.tolist() == (2 * ids).tolist()
            assert found.tolist() == np.array(np.nonzero(ids)).tolist()


def a_convolution_gives_the_right_answer(config: RunnerConfig) -> None:
    """On a GPU it needs libraries that the other models do not, such as cuDNN."""
    known = np.load(MODELS / "convolution.npz")
    with closing(open_runner(_other(config, "convolution"))) as runner:
        answer = runner.run({"x": known["x"]})["y"]
    # A GPU may round the products of a float32 convolution as it does for fp16.
    np.testing.assert_allclose(answer, known["y"], atol=TOLERANCE["fp16"])


def what_was_kept_in_fp32_does_not_overflow(config: RunnerConfig) -> None:
    with closing(open_runner(_other(config, "norm"))) as runner:
        normalized = runner.run({"x": np.full((1, 4), 300, np.float32)})["y"]
    np.testing.assert_allclose(normalized, 1, atol=1e-2)


def _other(
    config: RunnerConfig,
    name: str,
    inputs: tuple[TensorSpec, ...] = (),
    outputs: tuple[TensorSpec, ...] = (),
) -> RunnerConfig:
    path = str(MODELS / f"{name}.onnx")
    return replace(config, path=path, inputs=inputs, outputs=outputs, example_shapes={})


def _cached(config: RunnerConfig) -> dict[Path, int]:
    paths = Path(str(config.cache)).rglob("*")
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


_FOR_ALL = (
    answers_by_name_for_any_batch,
    the_caller_owns_its_arrays,
    each_thread_gets_its_own_answer,
    an_app_loads_what_the_race_left,
    the_provider_takes_the_graph,
    a_damaged_file_is_an_error,
)
_FOR_ONE = {
    "onnx-fp32": (sizes_may_depend_on_int64_values, a_convolution_gives_the_right_answer),
    "onnx-fp16": (what_was_kept_in_fp32_does_not_overflow,),
}
