"""Loads, runs and unloads the models of one serving worker."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable, Iterator

from agent.serving.heartbeat import Heartbeat
from sdk.app.deployed import is_exclusive, open_stored
from sdk.app.inputs import InputChecker
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest, short
from sdk.errors import BundleError, BusyError, EdgeError, InferenceError, InputError
from sdk.hardware.cpus import allowed_cpus
from sdk.interface import Tensors
from sdk.ipc.messages import Open, Subject
from sdk.limits import MAX_QUEUED_CALLS
from sdk.runtimes.backends import find_backend
from sdk.runtimes.runner import Runner
from sdk.store.reader import InstalledVersion, Store

# An app that had the Edge TPU to itself lets go of it a moment after the agent appears.
_HANDOVER_SECONDS = 3
# A replaced version is kept this long, for the replay of a failed call.
_LINGER_SECONDS = 5


class LoadedModel:
    def __init__(self, store: Store, wanted: Open) -> None:
        self.subject = wanted.subject
        manifest = store.manifest(self.subject.version)
        if not _may_run(manifest, wanted):
            raise InputError(f"{wanted.runtime} on {wanted.provider} runs no {wanted.variant!r}.")
        cores = _cores_for(store, self.subject)
        config = store.runner_config(
            manifest,
            wanted.variant,
            wanted.runtime,
            wanted.provider,
            min(wanted.threads, cores),
            wanted.example_shapes,
        )
        deadline = time.monotonic() + _HANDOVER_SECONDS * is_exclusive(config)
        with contextlib.ExitStack() as cleanup:
            try:
                cleanup.enter_context(store.hold(self.subject.version))
            except FileNotFoundError as cause:
                version = short(self.subject.version)
                raise BundleError(f"Version {version} was deleted from the store.") from cause
            self.runner = _retry_while_busy(
                lambda: open_stored(store, manifest, wanted.variant, config, wanted.fallback),
                deadline,
            )
            cleanup.callback(self.runner.close)
            self.close = cleanup.pop_all().close
        self.inputs = InputChecker(self.subject.name, manifest.interface.inputs)
        at_once = cores // config.threads if config.provider == "cpu" else 1
        self.slots = threading.Semaphore(at_once)
        self.connections = 0
        self.last_used = time.monotonic()


class LoadedModels:
    """Safe to call from many threads."""

    def __init__(self, store: Store, call_limit: float, tell: Callable[[Heartbeat], None]) -> None:
        self._store = store
        self._call_limit = call_limit
        self._tell = tell
        self._loaded: dict[object, LoadedModel] = {}
        self._loading: Subject | None = None
        self._load_lock = threading.Lock()
        self._heartbeat_lock = threading.Lock()
        self._queue = threading.Semaphore(MAX_QUEUED_CALLS)
        # The deadline of each thread's current call or load.
        self._deadlines: dict[int, float] = {}
        self._proven = False

    @contextlib.contextmanager
    def using(self, wanted: Open) -> Iterator[LoadedModel]:
        with self._load_lock:
            if wanted.key not in self._loaded:
                self._loaded[wanted.key] = self._load(wanted)
            loaded = self._loaded[wanted.key]
            loaded.connections += 1
            loaded.last_used = time.monotonic()
        try:
            yield loaded
        finally:
            with self._load_lock:
                loaded.connections -= 1

    def run(self, loaded: LoadedModel, tensors: Tensors, own: Runner | None = None) -> Tensors:
        model, thread = loaded.subject.name, threading.get_ident()
        feeds = loaded.inputs.from_mapping(tensors)
        if not self._queue.acquire(blocking=False):
            raise BusyError(f"'{model}' has {MAX_QUEUED_CALLS} calls waiting. Try again.")
        try:
            if not loaded.slots.acquire(timeout=self._call_limit):
                raise BusyError(f"'{model}' was busy for {self._call_limit:g} s. Try again.")
            self._deadlines[thread] = time.monotonic() + self._call_limit
            try:
                outputs = (own or loaded.runner).run(feeds)
            finally:
                del self._deadlines[thread]
                loaded.slots.release()
        finally:
            self._queue.release()
            loaded.last_used = time.monotonic()
        self._proven = True
        return outputs

    def send_heartbeat(self) -> None:
        # The lock keeps an older heartbeat from overtaking the one that announces a load.
        with self._heartbeat_lock:
            now = time.monotonic()
            deadline = min(self._deadlines.copy().values(), default=now + self._call_limit)
            self._tell(Heartbeat(deadline - now, self._loading, self._proven))

    def unload_unwanted(self, idle_limit: float) -> bool:
        """Unload idle and replaced models, and return whether any model remains."""
        if not self._load_lock.acquire(blocking=False):
            return True
        try:
            for key, loaded in list(self._loaded.items()):
                idle = time.monotonic() - loaded.last_used
                replaced = idle > _LINGER_SECONDS and not self._is_active(loaded.subject)
                if not loaded.connections and (idle > idle_limit or replaced):
                    self._loaded.pop(key).close()
            return bool(self._loaded)
        finally:
            self._load_lock.release()

    def _load(self, wanted: Open) -> LoadedModel:
        limit = find_backend(wanted.runtime, wanted.provider).load_limit
        thread = threading.get_ident()
        self._loading, self._deadlines[thread] = wanted.subject, time.monotonic() + limit
        self.send_heartbeat()
        try:
            return LoadedModel(self._store, wanted)
        except OSError as cause:
            raise InferenceError(f"The agent cannot load the model: {cause}.") from cause
        finally:
            self._loading = None
            del self._deadlines[thread]
            self.send_heartbeat()

    def _is_active(self, subject: Subject) -> bool:
        try:
            pointer = self._store.pointer(subject.model)
        except (EdgeError, OSError):
            return False
        return pointer is not None and subject.within(pointer.active) is not None


def _may_run(manifest: Manifest, wanted: Open) -> bool:
    if wanted.variant in find_backend(wanted.runtime, wanted.provider).variants:
        return True
    named = (
        each for variant in manifest.variants if variant.guard for each in variant.guard.fallbacks
    )
    return wanted.provider == "cpu" and Fallback(wanted.variant, wanted.runtime) in named


def _cores_for(store: Store, subject: Subject) -> int:
    """Return the number of cores that the model may use, within its --max-threads."""
    installed: tuple[InstalledVersion, ...] = ()
    with contextlib.suppress(BundleError):
        pointer = store.pointer(subject.model)
        installed = pointer.installed if pointer else ()
    limits = [each.max_threads for each in installed if subject.within(each)]
    return min([allowed_cpus(), *filter(None, limits)])


def _retry_while_busy(load: Callable[[], Runner], deadline: float) -> Runner:
    while time.monotonic() < deadline:
        with contextlib.suppress(BusyError):
            return load()
        time.sleep(0.2)
    return load()
