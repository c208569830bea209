from contextlib import nullcontext

import pytest

from host_tools.base.worker import BuildWorker


@pytest.fixture(scope="module")
def warm_worker():
    with BuildWorker() as worker:
        yield worker


@pytest.fixture
def shared_worker(warm_worker, monkeypatch):
    """Builds share one real child process, which saves each test its start."""

    def lend(progress):
        warm_worker.progress = progress
        return nullcontext(warm_worker)

    monkeypatch.setattr("host_tools.builder.pipeline.BuildWorker", lend)
    return warm_worker
