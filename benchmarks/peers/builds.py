"""Builds one model with each peer and checks its accuracy, once, and caches the results."""

import hashlib
import shutil
import tempfile
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.models import MODELS
from benchmarks.models.cache import cached
from benchmarks.peers.runtimes import PEERS, Infer, Job, open_onnxruntime
from benchmarks.report import hardware
from host_tools.evaluation.criteria import choose_criteria
from host_tools.samples.loading import Samples
from sdk.accuracy.check import judge
from sdk.base.process import Child
from sdk.base.text import one_line
from sdk.bundle.manifest import Accuracy
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import EdgeError

_TOOLS = (
    "onnxruntime",
    "onnxslim",
    "ai-edge-litert",
    "ai-edge-quantizer",
    "ncnn",
    "openvino",
    "nncf",
)
_BUILD_SECONDS = 3600
_RESULT_FILE = "entrant.json"


class PeerResult(msgspec.Struct, frozen=True):
    # Inside the peer's folder, unless it is the original.
    file: str | None = None
    accuracy: Accuracy | None = None
    failure: str | None = None


class PeerBuilds:
    """One model's peers. As in `edge build`, calibration samples are kept out of the check."""

    def __init__(self, model: str, scratch: Path) -> None:
        self.workload, self._scratch = MODELS[model](), scratch
        assert self.workload.samples is not None
        with np.load(self.workload.samples) as file:
            arrays = dict(file)
        labels = arrays.pop("labels", None)
        count = len(next(iter(arrays.values())))
        rows = ({name: each[i : i + 1] for name, each in arrays.items()} for i in range(count))
        feeds = TensorFile.write(scratch / "samples", rows)
        self._samples = Samples(feeds, None if labels is None else list(labels[:, None]))
        calibrating, self._held_out = self._samples.split(calibrate=True)
        job = Job(self.workload, feeds.select(calibrating), {}, scratch)
        self._reference = open_onnxruntime(job, self.workload.path, 1)
        self._job = replace(job, answers=self._reference(self.workload.feeds))

    @cached_property
    def _expected(self) -> TensorFile:
        answers = map(self._reference, self._samples.feeds)
        return TensorFile.write(self._scratch / "expected", answers)

    def accuracy(self, infer: Infer) -> Accuracy:
        feeds = self._samples.feeds.select(self._held_out)
        return self._accuracy_of(TensorFile.write(self._scratch / "answers", map(infer, feeds)))

    def _accuracy_of(self, answers: TensorFile) -> Accuracy:
        criteria, _ = choose_criteria({}, self._samples, self._expected, ())
        expected = self._expected.select(self._held_out)
        return judge(expected, answers, criteria.select(self._held_out))

    def result(self, peer: str) -> PeerResult:
        return msgspec.json.decode(
            (self._folder(peer) / _RESULT_FILE).read_bytes(), type=PeerResult
        )

    def open(self, peer: str, threads: int) -> Infer:
        path = self._folder(peer) / str(self.result(peer).file)
        return PEERS[peer].open(self._job, path, threads)

    def _folder(self, peer: str) -> Path:
        facts = [hardware(), *map(metadata.version, _TOOLS)]
        mark = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
        return cached(f"{self.workload.name}-{peer}-{mark}", lambda into: self._build(peer, into))

    def _build(self, peer: str, folder: Path) -> None:
        feeds = self._samples.feeds.select(self._held_out)
        with tempfile.TemporaryDirectory(dir=self._scratch) as work, Child() as child:
            job = replace(self._job, folder=Path(work))
            try:  # In a child, because some peers crash on some models.
                path, answers = child.call(_make_and_run, peer, job, feeds, timeout=_BUILD_SECONDS)
            except EdgeError as error:
                result = PeerResult(failure=one_line(error))
            else:
                is_made = path != self.workload.path
                for file in path.parent.glob(f"{path.stem}.*") if is_made else ():
                    shutil.move(file, folder / file.name)
                result = PeerResult(path.name if is_made else str(path), self._accuracy_of(answers))
        (folder / _RESULT_FILE).write_bytes(msgspec.json.encode(result))


def _make_and_run(peer: str, job: Job, feeds: TensorFile) -> tuple[Path, TensorFile]:
    path = PEERS[peer].make(job)
    infer = PEERS[peer].open(job, path, 1)
    return path, TensorFile.write(job.folder / "answers", map(infer, feeds))
