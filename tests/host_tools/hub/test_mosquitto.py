"""Reading Mosquitto's log. The lines are those of src/loop.c and src/handle_connect.c."""

import pytest

from host_tools.hub.broker.mosquitto import Mosquitto


@pytest.mark.parametrize(
    "farewell",
    [
        "Client cam disconnected.",
        "Client cam closed its connection.",
        "Client cam has exceeded timeout, disconnecting.",
        "Client cam been disconnected by administrative action.",
        "Bad socket read/write on client cam: A TLS error occurred.",
        "Client cam [::1:4000] disconnected: session taken over.",
    ],
)
def test_a_client_is_connected_until_any_release_says_that_it_left(tmp_path, farewell):
    lines = [
        "New client connected from ::1:4000 as cam (p2, c1, k120, u'device-1').",
        "New client connected from ::1:4001 as other (p4, c1, k120, u'device-2').",
        "Client other negotiated TLSv1.3 cipher TLS_AES_256_GCM_SHA384",
        farewell,
        "mosquitto version 2.1.2 running",
    ]
    (tmp_path / "log").write_text("\n".join([*lines, ""]))
    (tmp_path / "replay").write_text("#!/bin/sh\ncat log >&2\n")
    (tmp_path / "replay").chmod(0o755)
    mosquitto = Mosquitto(str(tmp_path / "replay"), tmp_path)
    mosquitto.stop()
    logins = {client: each.login for client, each in mosquitto.connections().items()}
    assert logins == {"other": "device-2"}
