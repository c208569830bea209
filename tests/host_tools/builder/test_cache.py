import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.cache import toolchain
from host_tools.cache.folder import CacheFolder
from host_tools.cache.steps import Cache
from host_tools.converters.base import Converted, NotApplicableError
from sdk.bundle.blob import Blob
from sdk.errors import ConversionError
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.host_tools.builder.test_pipeline import use_converter

X = {"x": normal(80, 64)}
TWO = ["onnx-fp32", "onnx-int8"]


@pytest.fixture(autouse=True)
def steps(tmp_path, monkeypatch):
    """An empty cache, which an edit to the checkout during the test does not void."""
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("host_tools.cache.steps.toolchain_digest", lambda: "tools")
    return tmp_path / "cache/steps"


@pytest.fixture
def build(tmp_path_factory, shared_worker):
    """Gives the manifest, and the steps that were done anew."""

    def build(model, **options):
        said, folder = [], tmp_path_factory.mktemp("out")
        manifest = build_files(model, BuildOptions(**options), folder, said.append)
        assert set(map(Blob.of_file, folder.iterdir())) == set(manifest.blobs)
        always = ("Reading the model", "Preparing images")
        done = [text for text in said if "reused" not in text]
        return manifest, [text for text in done if not text.startswith(always)]

    return build


def test_only_what_a_change_affects_is_redone(build, tmp_path, shared_worker, monkeypatch):
    model = models.dense(tmp_path / "m.onnx")
    options = {"samples": X, "variants": TWO, "task": "classify"}
    first, done = build(model, **options)
    assert "Building onnx-int8" in done
    with monkeypatch.context() as patch:
        calls, call = [], shared_worker.call
        patch.setattr(shared_worker, "call", lambda f, *rest: calls.append(f) or call(f, *rest))
        assert build(model, **options) == (first, [])
        assert calls == ["host_tools.models.onnx_original:read_onnx"]
    assert build(model, **options, cache=False) == (first, done)

    strict, done = build(model, **options, min_snr=90, max_drop=2, meta={"by": "me"})
    assert (done, strict.left_out[0].verdict) == ([], "inaccurate")
    _, done = build(model, **options | {"variants": [*TWO, "onnx-int8-dynamic"]})
    assert [step.split()[:2] for step in done] == [
        [verb, "onnx-int8-dynamic"] for verb in ("Building", "Checking", "Probing")
    ]
    _, done = build(model, **options | {"samples": {"x": X["x"] * 2}})
    assert "Building onnx-int8" in done and "Simplifying the graph" not in done


def test_new_external_weights_under_the_same_graph_are_noticed(build, tmp_path):
    def build_with(seed):
        path = models.dense(tmp_path / "m.onnx", seed)
        (tmp_path / "w.bin").unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
        return build(path, variants=["onnx-fp32"])[0].variants[0].file

    assert build_with(1) != build_with(2)


def test_images_are_prepared_again_when_one_changes(build, tmp_path):
    model, folder = models.convolutions(tmp_path / "m.onnx"), tmp_path / "images"
    for name in "ab":
        (folder / name).mkdir(parents=True)
        Image.new("RGB", (9, 9), (ord(name), 0, 0)).save(folder / name / "0.png")
    options = {"samples": folder, "shapes": {"x": (1, 3, 8, 8)}, "variants": ["onnx-fp32"]}
    first, _ = build(model, **options, preprocess="yolo")
    assert build(model, **options, preprocess="yolo") == (first, [])
    assert "Reading 2 images" in build(model, **options, preprocess="imagenet")[1]
    Image.new("RGB", (9, 9), "blue").save(folder / "a/0.png")
    assert build(model, **options, preprocess="yolo")[0].golden.inputs != first.golden.inputs


def test_a_metric_is_asked_every_time(build, tmp_path):
    model, asked = models.dense(tmp_path / "m.onnx"), []
    for _ in range(2):
        asked.clear()
        build(model, samples=X, variants=["onnx-fp32"], metric=lambda *_: asked.append(1) or 1)
        assert asked


def copy_graph(source):
    return Converted(source.path)


def test_a_search_is_redone_for_new_limits_and_for_any_metric(build, tmp_path, monkeypatch):
    use_converter(monkeypatch, copy_graph, "onnx-mixed")
    model = models.dense(tmp_path / "m.onnx")

    def searches(**options):
        _, done = build(model, samples=X, variants=["onnx-mixed"], **options)
        return "Building onnx-mixed" in done

    assert [searches(), searches(), searches(min_snr=30), searches(trials=2)] == [1, 0, 1, 1]
    metric = "tests.host_tools.builder.test_pipeline:half"
    assert searches(metric=metric) and searches(metric=metric)


def lack_a_tool(source):
    raise NotApplicableError("the tool is missing")


def run_out_of_time(source):
    raise ConversionError("it did not finish")


def test_a_failure_that_may_pass_is_tried_again(build, tmp_path, monkeypatch):
    use_converter(monkeypatch, lack_a_tool, "tflite-fp32")
    use_converter(monkeypatch, run_out_of_time)
    model, variants = models.dense(tmp_path / "m.onnx"), [*TWO, "tflite-fp32"]
    first, _ = build(model, samples=X, variants=variants)
    again = ["Building onnx-int8", "Building tflite-fp32"]
    assert build(model, samples=X, variants=variants) == (first, again)


class Steps:
    """Steps that write `size` bytes, each in a build of its own."""

    def __init__(self, tmp_path_factory, folder):
        self.folder, self.done, self.said = folder, [], []
        self._scratch = tmp_path_factory

    def __call__(self, given, size=100):
        into = self._scratch.mktemp(f"step{os.urandom(4).hex()}")

        def work():
            self.done.append(given)
            (into / "model").write_bytes(given.encode() * size)
            (into / "model.data").write_bytes(given.upper().encode())
            return Converted(into / "model", notes=("made",))

        cache = Cache(self.said.append, self.folder)
        made = cache.step(work, Converted, given=given, into=into)
        assert made == Converted(into / "model", notes=("made",))
        assert made.path.read_bytes() == given.encode() * size
        assert (into / "model.data").read_bytes() == given.upper().encode()


@pytest.fixture
def step(tmp_path_factory, steps):
    return Steps(tmp_path_factory, CacheFolder(steps, limit=100_000))


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes().replace(b"a", b"e").replace(b"A", b"E")),
    ],
)
def test_damage_to_any_file_is_noticed_and_mended(step, steps, damage):
    step("a")
    files = list(steps.iterdir())
    for path in files:
        damage(path)
        step("a")
        step("a")
    assert len(files) == 3 and len(step.done) == 4


def test_a_record_of_a_newer_format_or_another_program_is_made_again(step, steps):
    step("a")
    [record] = steps.glob("*.step")
    for body in (b'{"format":99,"result":1,"files":{}}', b"[]"):
        digest = hashlib.sha256(record.stem.encode() + body).hexdigest()
        record.write_bytes(digest.encode() + b"\n" + body)
        step("a")
        step("a")
    assert step.done == list("aaa")


def test_what_was_used_longest_ago_goes_first(step, steps):
    for given in "aba":
        step(given, 30_000)
        for path in steps.iterdir():  # File times are too coarse to tell steps this quick apart.
            os.utime(path, (0, path.stat().st_mtime - 10))
    step("c", 30_000)
    assert sum(path.stat().st_size for path in steps.iterdir()) <= 100_000
    for given in "acb":
        step(given, 30_000)
    assert step.done == list("abcb")
    step("d", 60_000)
    assert "too large" in step.said[0]


def test_builds_that_share_and_evict_at_once_all_get_their_results(step):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda given: step(given, 20_000), "aabbccddee" * 6))
    assert set(step.done) == set("abcde")


def test_an_interrupted_write_leaves_nothing(step, steps, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.copyfileobj", interrupt)
        step("a")
    assert not list(steps.iterdir())


def test_an_unusable_folder_is_reported_and_does_no_harm(step, steps):
    steps.parent.touch()
    step("a")
    assert step.said[0].startswith("Not kept in the cache")


def test_arrays_in_a_key_count_in_full(steps, tmp_path):
    cache, labels = Cache(folder=CacheFolder(steps)), np.zeros(5000, int)
    assert cache.step(lambda: 1, int, given=[labels], into=tmp_path) == 1
    labels[2500] = 1
    assert cache.step(lambda: 2, int, given=[labels], into=tmp_path) == 2


def test_other_code_libraries_or_processors_make_another_toolchain(tmp_path, monkeypatch):
    def digest_in_a_new_process():
        toolchain._source_digest.cache_clear()
        monkeypatch.setattr(toolchain, "_INSTALLED_AT_IMPORT", toolchain._installed())
        return toolchain.toolchain_digest()

    monkeypatch.setattr(toolchain, "_ROOT", tmp_path)
    monkeypatch.setattr(toolchain, "_source_digest", cache(toolchain._source_digest.__wrapped__))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "host_tools").mkdir()
    (converter := tmp_path / "host_tools/int8.py").write_text("BITS = 8")
    digests = [digest_in_a_new_process(), digest_in_a_new_process()]
    converter.write_text("BITS = 7")
    os.utime(converter, (0, 0))
    assert toolchain.toolchain_digest() is None
    digests.append(digest_in_a_new_process())
    for record in ("onnx-99.dist-info", "Pillow-99.egg-info"):
        (tmp_path / record).mkdir()
        digests.append(digest_in_a_new_process())
    monkeypatch.setattr(toolchain, "_processor", lambda: ("another",))
    digests.append(digest_in_a_new_process())
    assert digests[0] == digests[1] and len(set(digests)) == 5
