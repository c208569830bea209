"""Describes a module's public names, so that a double can be set against the real one."""

import enum
import importlib
import inspect
import re


def offered(module_name):
    """For each name of a double: an enum's value, a function's parameters, or None."""
    found = {}

    def visit(path, thing):
        found[path] = None
        if isinstance(thing, enum.EnumMeta):
            found.update({f"{path}.{member.name}": member.value for member in thing})
        elif inspect.isclass(thing):
            for name in vars(thing):
                if not name.startswith("_"):
                    visit(f"{path}.{name}", getattr(thing, name))
            if path in ("Builder", "OnnxParser", "Runtime"):  # The rest are never made by a caller.
                visit(f"{path}.__init__", thing.__init__)
        elif inspect.isfunction(thing):
            found[path] = [name for name in inspect.signature(thing).parameters if name != "self"]

    for name, thing in vars(importlib.import_module(module_name)).items():
        if not name.startswith("_") and not inspect.ismodule(thing):
            visit(name, thing)
    return found


def mismatches(module_name, claims):
    """The claims of `offered` that the real module does not bear out."""
    module, faults = importlib.import_module(module_name), []
    for path, claim in claims.items():
        thing = module
        try:
            for part in path.split("."):
                thing = getattr(thing, part)
        except AttributeError:
            faults.append(f"{path} is absent")
            continue
        if isinstance(claim, int) and int(thing) != claim:
            faults.append(f"{path} is {int(thing)}")
        if isinstance(claim, list) and not any(_fits(claim, real) for real in _signatures(thing)):
            faults.append(f"{path} takes {_signatures(thing)}")
    return faults


def _signatures(function):
    """From a compiled function's docstring: each parameter's name, and if it is optional."""
    found = []
    pattern = rf"^\s*(?:\d+\. )?{function.__name__}\((.*)\)(?: ->.*)?$"
    for text in re.findall(pattern, function.__doc__ or "", re.MULTILINE):
        parameters = filter(None, re.sub(r"<[^>]*>|\[[^]]*\]", "", text).split(","))
        named = [(re.split("[:=]", part)[0].split()[-1], "=" in part) for part in parameters]
        found.append([parameter for parameter in named if parameter[0] != "self"])
    return found


def _fits(claim, real):
    names = [name for name, _ in real[: len(claim)]]
    return names == claim and all(optional for _, optional in real[len(claim) :])
