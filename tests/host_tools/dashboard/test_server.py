import json
import socket
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from host_tools.dashboard.server import open_dashboard
from host_tools.fleet.devices import Device, register, unregister
from host_tools.fleet.home import Fleet
from sdk.bundle.signing import SigningKey
from sdk.errors import EdgeError, InputError
from sdk.limits import MAX_DASHBOARD_CONNECTIONS
from tests.processes import eventually


@pytest.fixture
def port():
    with open_dashboard(port=0) as dashboard:
        assert urlsplit(dashboard.url).hostname == "127.0.0.1"
        yield urlsplit(dashboard.url).port


def ask(port, path, method="GET", **headers):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def changes(port, since=""):
    return json.loads(ask(port, f"/api/fleet?since={since}")[2])


def names(answer):
    return [device["name"] for device in answer["devices"]]


def test_an_empty_home_gets_a_page_and_stays_empty(port, edge_home):
    status, headers, body = ask(port, "/")
    assert (status, headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    assert b"main.js" in body
    assert "default-src 'none'; script-src 'self'" in headers["Content-Security-Policy"]
    assert changes(port)["source"]["fleet"] is None
    assert not list(edge_home.iterdir())


def test_only_this_computer_s_own_page_is_answered_and_only_with_its_own_files(port):
    for host in ("localhost", "localhost:9", f"127.0.0.1:{port}", "[::1]:80"):
        assert ask(port, "/api/fleet", Host=host)[0] == 200
    for host in ("fleet.test", f"fleet.test:{port}", "localhost.fleet.test", ""):
        assert ask(port, "/", Host=host)[0] == ask(port, "/api/fleet", Host=host)[0] == 403
    assert ask(port, "/api/fleet", **{"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert ask(port, "/api/fleet", "POST")[0] == 501
    for path in ("/../server.py", "/server.py", "/api/device?name=nobody"):
        assert ask(port, path)[0] == 404


def test_a_page_gets_only_what_has_changed_and_learns_of_removals(port):
    fleet = Fleet.open()
    register(fleet, Device("a", SigningKey().public, "rpi", {}))
    first = eventually(lambda: names(answer := changes(port)) == ["a"] and answer)
    assert names(changes(port, first["revision"])) == []

    register(fleet, Device("b", SigningKey().public, "rpi", {}))
    second = eventually(lambda: names(answer := changes(port, first["revision"])) and answer)
    assert (names(second), second["whole"]) == (["b"], False)

    unregister(fleet, "a")
    third = eventually(lambda: (answer := changes(port, second["revision"]))["whole"] and answer)
    assert names(third) == ["b"]
    assert changes(port, "nonsense")["whole"]
    assert ask(port, "/api/latency?model=m&hours=soon")[0] == 400


def test_a_connection_beyond_the_limit_is_closed(port, monkeypatch):
    monkeypatch.setattr("host_tools.dashboard.server._Handler.timeout", None)

    def is_answered():
        with suppress(ConnectionError):
            return ask(port, "/")[0] == 200

    with ExitStack() as crowd:
        for _ in range(MAX_DASHBOARD_CONNECTIONS):
            crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert not is_answered()
    eventually(is_answered)


def test_a_port_that_cannot_be_used_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        in_use = open_dashboard(port=taken.getsockname()[1])
        with pytest.raises(EdgeError, match=r"it is in use.*--port"), in_use:
            pass
    with pytest.raises(InputError, match="--port is 70000"), open_dashboard(port=70000):
        pass
