"""A fleet on this computer: Mosquitto, and agents enrolled in the test's `EDGE_HOME`."""

from contextlib import ExitStack

from msgspec.structs import replace

import host_tools
import sdk
from host_tools.fleet.devices import Device, new_config, register
from host_tools.fleet.home import Fleet
from sdk.bundle.signing import SigningKey
from tests.bundles import X, write_scaler_bundle
from tests.processes import Agent, Mosquitto
from tests.simulation.fleet import SimulatedFleet


class Rig(ExitStack):
    def __init__(self, folder, *broker_settings):
        super().__init__()
        self.folder = folder
        self.mosquitto = self.enter_context(Mosquitto(folder, *broker_settings))
        self.fleet = Fleet.open()
        self.fleet.set_broker(self.mosquitto.broker)

    def enrol(
        self, name="cam-1", target="local", tags=None, env=None, python=None, waits=None, **settings
    ):
        """An agent that is enrolled, and not yet started."""
        config = new_config(self.fleet, name, self.mosquitto.broker)
        config = replace(config, **{"store": str(self.folder / f"{name}-store"), **settings})
        key = SigningKey(config.device_key).public
        register(self.fleet, Device(name, key, target, tags or {}))
        agent = Agent(config, self.folder, env, python, waits)
        self.callback(agent.stop)
        return agent

    def device(self, *arguments, **options):
        return self.enrol(*arguments, **options).start().wait_until_connected()

    def simulate(self, count, **options):
        """That many simulated devices, enrolled and connected."""
        devices = SimulatedFleet(self.fleet, self.mosquitto.broker, self.folder, count, **options)
        self.callback(devices.close)
        return devices.start()

    def bundle(self, factor, **options):
        return scaler_bundle(self.folder, factor, **options)


def scaler_bundle(folder, factor, **options):
    """A bundle of `y = x * factor` named "scaler", signed by this fleet. It needs no build."""
    fleet = Fleet.open()
    path = folder / f"scaler-{len(list(folder.glob('*.edge')))}.edge"
    key, chain = fleet.deploy_key(), fleet.trust.chain
    return write_scaler_bundle(path, factor, fleet.id, key, chain, **options)


def deploy(bundle, **options):
    [outcome] = host_tools.deploy(bundle, devices=["cam-1"], timeout=300, **options).devices
    return outcome


def model_status():
    [device] = host_tools.status(devices=["cam-1"]).devices
    return device.models[0]


def files_of(store):
    folders = (store.models, store.versions, store.blobs.folder, store.cache)
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths}


def factor_served(name="scaler"):
    return float(sdk.load(name, follow=False).infer(X)[0, 0])
