"""The HTTP routes. Calls that can block run on threads, so that the event loop always answers."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, Awaitable, Callable, TypeVar

from msgspec import to_builtins
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from agent.http import metrics
from agent.http.access import AccessControl, refusal
from agent.http.bodies import Bodies
from agent.http.models import Models
from agent.http.pictures import Pictures, read_options
from agent.http.releases import SideFileResponse, describe_release
from agent.http.wire import inference
from agent.http.wire.inference import JSON_LENGTH, TooLargeError
from sdk.bundle.release import ONLY, full_name, split_name
from sdk.errors import (
    BundleError,
    BusyError,
    EdgeError,
    InputError,
    ModelNotFoundError,
    NoSuchPartError,
    UnavailableError,
)
from sdk.hardware.sensors import read_sensors
from sdk.ipc.client import read_metrics
from sdk.limits import MAX_HTTP_CALLS_PER_MODEL, MAX_HTTP_CONNECTIONS, MAX_HTTP_PAUSE_SECONDS, MIB
from sdk.store.reader import Store
from sdk.version import VERSION

T = TypeVar("T")

# The last parts of the paths that take POST, which look like a member's name to a GET.
_POSTED = ("infer", "detect", "classify")
_STATUSES = (
    (ModelNotFoundError, 404),
    (NoSuchPartError, 404),
    (TooLargeError, 413),
    (BundleError, 503),  # The store is damaged, which is no fault of the request.
    (InputError, 400),
    (BusyError, 503),
    (UnavailableError, 503),
)


def create_app(
    store: Store, token: str | None, max_pause: float = MAX_HTTP_PAUSE_SECONDS
) -> ASGIApp:
    api = _Api(store, max_pause)
    routes = [
        # The protocol's specification has no trailing slash, but its OpenAPI file has one.
        Route("/v2", api.server_metadata),
        Route("/v2/", api.server_metadata),
        Route("/v2/health/live", api.live),
        Route("/v2/health/ready", api.ready),
        Route("/v2/models", api.model_list),
        Route("/metrics", api.metrics),
    ]
    releases = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    members = ("/v2/models/{name}/{member}", "/v2/models/{name}/{member}/versions/{version}")
    for model in (*releases, *members):
        routes += [
            Route(model, api.model_metadata),
            Route(f"{model}/ready", api.model_ready),
            Route(f"{model}/infer", api.infer, methods=["POST"]),
            Route(f"{model}/detect", partial(api.picture, "detect"), methods=["POST"]),
            Route(f"{model}/classify", partial(api.picture, "classify"), methods=["POST"]),
        ]
    routes += [Route(f"{release}/files/{{file}}", api.side_file) for release in releases]
    handlers = dict.fromkeys((HTTPException, EdgeError, MemoryError, Exception), _error_response)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False  # A redirect has no error text, and loses a proxy's TLS.
    return AccessControl(app, token, api.responses, max_pause)


class _Api:
    def __init__(self, store: Store, max_pause: float) -> None:
        self.responses: Counter[int] = Counter()
        self._store = store
        self._models = Models(store)
        self._bodies = Bodies(max_pause)
        self._pictures = Pictures()
        # By name and version, so that the calls stuck in one version do not count for the next.
        self._in_flight: Counter[tuple[str, str | None]] = Counter()
        # Large JSON is parsed one request at a time, because it takes many times its size.
        self._parsing = threading.Lock()
        # A thread for each connection at most, so that one stuck model holds up no other.
        self._threads = ThreadPoolExecutor(MAX_HTTP_CONNECTIONS)

    async def server_metadata(self, request: Request) -> Response:
        extensions = ["binary_tensor_data"]
        return JSONResponse({"name": "edgeship", "version": VERSION, "extensions": extensions})

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        await self._off_loop(read_metrics, self._store)
        if faults := await self._off_loop(self._models.faults):
            raise UnavailableError(faults[0])
        return JSONResponse({"live": True, "ready": True})

    async def metrics(self, request: Request) -> Response:
        by_model = await self._off_loop(read_metrics, self._store)
        text = metrics.render_metrics(by_model, await self._off_loop(read_sensors), self.responses)
        return Response(text, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def model_list(self, request: Request) -> Response:
        names = await self._off_loop(self._models.names)
        return JSONResponse({"models": [{"name": name} for name in names]})

    async def model_metadata(self, request: Request) -> Response:
        return JSONResponse(await self._for_model(request, self._describe))

    def _describe(self, name: str, version: str | None) -> dict[str, Any]:
        release, member = split_name(name)
        served = self._models.release(release, version)
        if member in _POSTED and member not in served.models:
            raise HTTPException(405, headers={"Allow": "POST"})
        whole = describe_release(served) if served.has_parts and not member else {}
        if not member and len(served.models) > 1:
            return whole
        model = served.model(member)
        return {
            **whole,
            "name": name,
            "versions": [model.version],
            "platform": "edgeship_bundle",
            "inputs": [inference.describe_tensor(spec) for spec in model.inputs],
            "outputs": [inference.describe_tensor(spec) for spec in model.outputs],
            "class_names": model.class_names,
            "preprocessing": to_builtins(model.preparation),
            "parameters": {"variant": model.variant, "provider": model.provider},
        }

    async def model_ready(self, request: Request) -> Response:
        described = await self._for_model(request, self._describe)
        return JSONResponse({"name": described["name"], "ready": True})

    async def side_file(self, request: Request) -> Response:
        def respond(name: str, version: str | None) -> Response:
            served = self._models.release(name, version)
            return SideFileResponse(served, request.path_params["file"])

        return await self._for_model(request, respond)

    async def infer(self, request: Request) -> Response:
        length = request.headers.get(JSON_LENGTH)
        if length is not None and not (length.isascii() and length.isdigit() and len(length) < 20):
            raise InputError(f"{JSON_LENGTH} must be the number of bytes of the JSON.")
        async with self._bodies.read(request) as body:
            json_length = None if length is None else int(length)
            answer = await self._for_model(request, self._infer, body, json_length)
        if answer.json_length is None:
            return Response(answer.body, media_type="application/json")
        headers = {JSON_LENGTH: str(answer.json_length)}
        return Response(answer.body, headers=headers, media_type="application/octet-stream")

    def _infer(
        self, name: str, version: str | None, body: bytes, json_length: int | None
    ) -> inference.InferenceResponse:
        model = self._models.get(name, version)
        is_large = (len(body) if json_length is None else json_length) > MIB
        with self._parsing if is_large else nullcontext():
            call = inference.read_request(
                body, json_length, model.inputs, model.outputs, model.pinned
            )
        outputs, answering = model.infer_with_version(call.feeds)
        if answering != model.version and (version or call.binary.keys() - outputs.keys()):
            raise InputError(
                f"The state comes from {answering}, and this request needs {model.version}. "
                "Start from zeros."
            )
        return inference.write_response(call, outputs, name, answering)

    async def picture(self, method: str, request: Request) -> Response:
        options = read_options(method, request.query_params.multi_items())

        def answer(name: str, version: str | None, body: bytes) -> bytes:
            return self._pictures.answer(self._models.get(name, version), method, body, options)

        async with self._bodies.read(request) as body:
            document = await self._for_model(request, answer, body)
        return Response(document, media_type="application/json")

    async def _for_model(self, request: Request, work: Callable[..., T], *arguments: Any) -> T:
        path = request.path_params
        name, version = full_name(path["name"], path.get("member", ONLY)), path.get("version")
        key = (name, self._models.loaded_version(name))
        if self._in_flight[key] >= MAX_HTTP_CALLS_PER_MODEL:
            raise BusyError(f"{MAX_HTTP_CALLS_PER_MODEL} calls wait for this model. Try again.")
        self._in_flight += Counter([key])
        try:
            return await self._off_loop(work, name, version, *arguments)
        finally:
            self._in_flight -= Counter([key])  # Subtraction drops a key that reaches zero.

    def _off_loop(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = ". Models are under /v2/models/NAME." * (error.status_code in (404, 405))
        return refusal(error.status_code, error.detail + hint, error.headers)
    if isinstance(error, MemoryError):
        error = BusyError("The server is out of memory. Try again, or send a smaller batch.")
    if not isinstance(error, EdgeError):
        return refusal(500, "The server failed. The agent's log has the cause.")
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    return refusal(status, error, {"Retry-After": "1"} if status == 503 else None)
