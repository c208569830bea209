"""The hub's config: one TOML file. It holds a login at the broker, and no key that can deploy."""

import ipaddress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sdk.base.formats import check_name, is_digest
from sdk.base.text import parse_size, read_text_file
from sdk.bundle.signing import Signed
from sdk.errors import InputError
from sdk.limits import PIECE_BYTES
from sdk.protocol.broker import Broker
from sdk.setup.config_text import parse_settings, refuse_unknown, setting_line

HUB_FORMAT = 1
DEFAULT_MAX_DISK = "20GB"


class MosquittoSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # One of the server's addresses. Without it, all of them.
    interface: str | None = None
    port: int
    program: str = "mosquitto"
    # The logins that may use all of the fleet's topics: the owner's and the hub's own.
    stewards: tuple[str, ...]
    certificate: str
    private_key: str
    # As it was when this file was written, in DER. Later ones come through the broker.
    revocation_list: bytes


class Signer(Struct, frozen=True):
    """The key that signs the hub's answers about the history, and the root key's `HubGrant`."""

    secret: str
    grant: Signed


class HubConfig(Struct, frozen=True, kw_only=True):
    format: int = HUB_FORMAT
    fleet: str
    root_key: str
    max_disk: str = DEFAULT_MAX_DISK
    keys: tuple[Signed, ...]
    broker: Broker
    mosquitto: MosquittoSettings | None = None
    # The file has it in the last of the `keys`, where an earlier release's hub passes over it.
    signer: Signer | None = None

    def __repr__(self) -> str:
        return f"HubConfig({self.fleet!r})"

    def check(self) -> "HubConfig":
        check_name(self.fleet, "fleet")
        if not is_digest(self.root_key):
            raise InputError("`root_key` must be 64 hexadecimal digits. Run `edge hub init` again.")
        if (size := self.max_disk_bytes()) < PIECE_BYTES:
            raise InputError(f"A `max_disk` of {size} bytes holds nothing. Write it like 20GB.")
        if self.signer and not is_digest(self.signer.secret):
            raise InputError("Its `signer` is damaged. Run `edge hub init` again.")
        self.broker.check()
        if (own := self.mosquitto) is not None:
            if not 0 < own.port < 2**16:
                raise InputError(f"{own.port} is not a port. Give 1 to 65535.")
            if own.interface is not None and not _is_address(own.interface):
                raise InputError(
                    f"{own.interface!r} is not an IP address. Give one of the server's."
                )
            for login in own.stewards:
                check_name(login, "login")
        return self

    def max_disk_bytes(self) -> int:
        return parse_size(self.max_disk, "`max_disk`")

    def own_broker(self) -> Broker:
        """Return the broker that the hub connects to. It reaches its own Mosquitto locally."""
        if self.mosquitto is None:
            return self.broker
        host = self.mosquitto.interface or "0.0.0.0"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return replace(self.broker, url=broker_url(host, self.mosquitto.port))


def broker_url(host: str, port: int) -> str:
    return f"mqtts://[{host}]:{port}" if ":" in host else f"mqtts://{host}:{port}"


def render_hub_config(config: HubConfig) -> str:
    settings = msgspec.json.decode(msgspec.json.encode(config))
    lines = ["# edgeship hub. This file holds secrets. Restart the hub after a change."]
    if signer := settings.pop("signer"):
        settings["keys"][-1]["signer"] = msgspec.json.encode(signer).decode()
    tables = [("[[keys]]", each) for each in settings.pop("keys")]
    tables[:0] = [(f"[{name}]", settings.pop(name)) for name in ("broker", "mosquitto")]
    for header, table in [(None, settings), *tables]:
        if table is not None:
            lines += ["", header] if header else []
            lines += [setting_line(key, value) for key, value in table.items()]
    return "\n".join(lines) + "\n"


def read_hub_config(path: Path) -> HubConfig:
    """Read the config. Paths of PEM files in `[broker]` are relative to the file's folder."""
    text = read_text_file(path)
    try:
        settings = parse_settings(text, HUB_FORMAT)
        refuse_unknown(settings, HubConfig, broker=Broker, mosquitto=MosquittoSettings)
        config = msgspec.convert(settings, HubConfig)
        for signer in (each["signer"] for each in settings["keys"] if "signer" in each):
            config = replace(config, signer=msgspec.json.decode(str(signer), type=Signer))
        return replace(config, broker=config.broker.at(path.absolute().parent)).check()
    except msgspec.DecodeError as cause:
        raise InputError(f"{path}: {cause}. Correct that, or run `edge hub init` again.") from cause
    except InputError as cause:
        raise InputError(f"{path}: {cause}") from cause


def _is_address(text: str) -> bool:
    try:
        return "%" not in str(ipaddress.ip_address(text))  # A zone's name may be any text.
    except ValueError:
        return False
