"""The clean-up at the end of a command, in a fleet whose reports take a while to read."""

import os
import time

import pytest

from host_tools.connection.session.session import Session
from host_tools.fleet.devices import Device, register_all
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from host_tools.retention.needs import tidy_host


@pytest.mark.parametrize(("devices", "waits"), [(100, False), (101, True)])
def test_only_a_large_fleet_is_tidied_once_a_day(devices, waits, monkeypatch):
    fleet = Fleet.open()
    register_all(fleet, (Device(f"cam-{each}", "0" * 64, "rpi", {}) for each in range(devices)))

    def is_left_after(seconds):
        monkeypatch.setattr(time, "time", lambda: began + seconds)
        (unneeded := fleet.folder / "versions" / ("a" * 64)).mkdir(exist_ok=True)
        os.utime(unneeded, (0, 0))
        tidy_host(session)
        return unneeded.exists()

    with open_history(fleet) as history:
        session, began = Session(fleet, history, []), time.time()
        left = [is_left_after(each) for each in (0, 3600, 25 * 3600, -3600)]
    assert left == [False, waits, False, False]
