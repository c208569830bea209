"""What the dashboard says after its connections have died unseen. These need no browser."""

import threading
import time
from contextlib import closing

from host_tools.connection.hub.messages import HubStatus, HubTopics
from host_tools.dashboard import watcher
from host_tools.dashboard.fleet_view import DataSource, FleetView
from host_tools.dashboard.pulse import Pulse
from sdk.mqtt.link import Link
from sdk.mqtt.mailbox import Mailbox
from sdk.protocol import wire
from tests.processes import eventually


def test_after_a_sleep_it_trusts_none_of_its_connections(rig, monkeypatch):
    rig.enrol("cam-1")
    view, stopping = FleetView(DataSource("")), threading.Event()

    def is_confirmed():
        return view.changes("").source.confirmed

    def connections():
        return rig.mosquitto.log.count("New client connected")

    thread = threading.Thread(target=watcher.keep_current, args=(view, stopping))
    thread.start()
    try:
        eventually(is_confirmed)
        before, clock = connections(), time.time
        monkeypatch.setattr(time, "time", lambda: clock() + 3600)
        eventually(lambda: is_confirmed() and connections() >= before + 3, 20)
    finally:
        stopping.set()
        thread.join()


def test_a_hub_that_does_not_return_with_the_broker_is_missed_without_a_deploy_key(rig):
    broker = rig.mosquitto.broker

    def announce_hub():
        with closing(Link(broker, "hub", [topic], Mailbox())) as link:
            eventually(lambda: link.publish(topic, wire.encode(HubStatus(True)), retain=True))

    def faults():
        pulse.beat(can_sign=False)
        pulse.listen()
        return bool(pulse.broker_fault), bool(pulse.hub_fault)

    topic = HubTopics(broker.prefix, rig.fleet.id).status
    announce_hub()
    with closing(Pulse(rig.fleet, broker)) as pulse:
        eventually(lambda: faults() == (False, False) and pulse.is_confirmed)
        rig.mosquitto.stop()
        eventually(lambda: faults() == (True, False))
        rig.mosquitto.start()
        eventually(lambda: faults() == (False, True), 20)
        announce_hub()
        eventually(lambda: faults() == (False, False))
