"""The local device: this computer, enrolled like any other device."""

from msgspec.structs import replace

from host_tools.fleet.devices import Device, new_config, read_device, register
from host_tools.fleet.home import PRIVATE, Fleet
from sdk.base.files import write_atomically
from sdk.base.locks import locked
from sdk.base.paths import LOCAL_DEVICE, local_config, local_folder, local_store
from sdk.base.text import read_text_file
from sdk.bundle.signing import SigningKey
from sdk.setup.device_config import DeviceConfig, parse_config, render_config


def local_device(fleet: Fleet) -> Device:
    """Return the local device, enrolling it on first use."""
    with locked(fleet.folder / "lock", timeout=30):
        if not local_config().exists():
            local_folder().mkdir(exist_ok=True)
            # Relative, so that EDGE_HOME can be moved.
            write_local_config(
                replace(new_config(fleet, LOCAL_DEVICE, None), store=local_store().name)
            )
        device = Device(
            LOCAL_DEVICE, SigningKey(read_local_config().device_key).public, LOCAL_DEVICE, {}
        )
        if read_device(fleet, LOCAL_DEVICE) != device:
            register(fleet, device)
    return device


def read_local_config() -> DeviceConfig:
    return parse_config(read_text_file(local_config()), str(local_config()))


def write_local_config(config: DeviceConfig) -> None:
    write_atomically(local_config(), render_config(config).encode(), PRIVATE)
