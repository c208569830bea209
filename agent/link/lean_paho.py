"""Imports paho without its support for proxies, unless the environment names one.

That support loads `urllib.request`, and with it over 1 MiB that an idle agent would hold for
nothing. paho uses it only if it finds PySocks.
"""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import Any


def _import_paho() -> None:
    # None makes an import fail, as if the package were not installed.
    stand_ins: dict[str, Any] = {"socks": None, "urllib.request": ModuleType("unused")}
    if "mqtt_proxy" in map(str.lower, os.environ) or stand_ins.keys() & sys.modules.keys():
        return
    sys.modules.update(stand_ins)
    try:
        importlib.import_module("paho.mqtt.client")
    finally:
        for name in stand_ins:
            del sys.modules[name]


_import_paho()
