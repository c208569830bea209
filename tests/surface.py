"""Lists what users' programs may rely on: names, arguments, flags, routes and JSON fields.

`python -m tests.surface` rewrites the list. A result's class is named only to group its fields: the
class is not exported, and may be renamed.
"""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import msgspec

import host_tools
import sdk
from agent.http.app import create_app
from agent.http.metrics import render_metrics
from agent.service.removal import Uninstallation
from agent.status import AgentRun, AgentStatus, ModelSummary
from host_tools.hub.config import HubConfig
from sdk.hardware.sensors import Sensors
from sdk.metrics import Figures
from sdk.setup.device_config import DeviceConfig
from sdk.setup.diagnosis import Diagnosis
from sdk.setup.installation import Installation
from sdk.store.reader import Store
from tests.commands import agent_commands, all_commands, flags
from tests.tools import ROOT

PUBLIC = ROOT / "tests/fixtures/public.txt"
_AGENT_RESULTS = {
    "run": AgentRun,
    "load": ModelSummary,
    "status": AgentStatus,
    "doctor": Diagnosis,
    "install": Installation,
    "uninstall": Uninstallation,
}


def public_names():
    kinds = (_commands, _sdk_names, _host_names, _agent_results, _settings, _http, _variables)
    return sorted({line for kind in kinds for line in kind()})


def _commands():
    for command in all_commands():
        yield " ".join([command.name, *(typed for typed, _ in command.arguments)])
        yield from (
            f"{command.name} {flag}" for typed, _ in command.options for flag in flags(typed)
        )


def _sdk_names():
    for name in sdk.__all__:
        value = getattr(sdk, name)
        yield f"sdk.{name}"
        if inspect.isfunction(value):
            yield from _parameters(f"sdk.{name}", value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"sdk.{name} is {', '.join(base.__name__ for base in value.__bases__)}"
        elif inspect.isclass(value):
            for member in {*vars(value), *vars(value).get("__annotations__", ())}:
                if not member.startswith("_"):
                    yield f"sdk.{name}.{member}"
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield from _parameters(f"sdk.{name}.{member}", method)


def _host_names():
    for name in host_tools.__all__:
        function = getattr(host_tools, name)
        yield from _parameters(f"host_tools.{name}", function)
        if inspect.isclass(function):
            continue
        returned = inspect.signature(function).return_annotation
        yield f"host_tools.{name} gives {', '.join(each.__name__ for each in records_in(returned))}"
        yield from _fields(returned, set())


def _agent_results():
    for command in agent_commands():
        result = _AGENT_RESULTS[command.name.split()[-1]]
        yield f"{command.name} gives {result.__name__}"
        yield from _fields(result, set())


def _settings():
    for file, config in {"agent.toml": DeviceConfig, "hub.toml": HubConfig}.items():
        yield from (line.replace("json", file, 1) for line in _fields(config, set()))


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate(p for p in parameters if p.name != "self"):
        if each.kind is each.VAR_KEYWORD and typing.get_args(each.annotation):
            [keywords] = typing.get_args(each.annotation)
            yield from (f"{name}({keyword}=)" for keyword in keywords.__annotations__)
        elif each.kind is each.KEYWORD_ONLY:
            yield f"{name}({each.name}=)"
        else:
            yield f"{name}({position}: {each.name})"


def records_in(kind):
    """The dataclasses and structs that a type is made of."""
    if inspect.isclass(kind) and not typing.get_args(kind):
        return [kind] if dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct) else []
    return [record for part in typing.get_args(kind) for record in records_in(part)]


def _fields(kind, seen):
    for record in set(records_in(kind)) - seen:
        seen.add(record)
        for name, inner in typing.get_type_hints(record).items():
            if not name.startswith("_") and typing.get_origin(inner) is not typing.ClassVar:
                parts = ", ".join(each.__name__ for each in records_in(inner))
                yield f"json {record.__name__}.{name}" + (f": {parts}" if parts else "")
                yield from _fields(inner, seen)
        if hasattr(record, "succeeded"):
            yield f"property {record.__name__}.succeeded"


def _http():
    for route in create_app(Store(Path("unused")), token=None)._app.routes:
        yield from (f"http {method} {route.path}" for method in route.methods - {"HEAD"})
    figures = Figures(version="0", health="healthy", p50_ms=1, p95_ms=1, p99_ms=1)
    metrics = render_metrics({"model": figures}, Sensors(1, True, 1), {200: 1})
    yield from (f"metric {name}" for name in re.findall(r"^# TYPE (.+)", metrics, re.MULTILINE))


def _variables():
    sources = (
        path for top in ("sdk", "agent", "host_tools") for path in (ROOT / top).rglob("*.py")
    )
    for path in sources:
        yield from (f"env {name}" for name in re.findall(r'"(EDGE_[A-Z_]+)"', path.read_text()))


if __name__ == "__main__":
    PUBLIC.write_text("\n".join(public_names()) + "\n")
