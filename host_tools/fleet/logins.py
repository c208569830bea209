"""The login that a device, an image, a key or a hub gets at the user's own broker."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from msgspec.structs import replace

from sdk.errors import InputError
from sdk.protocol.broker import Broker

GIVE_A_LOGIN = (
    "Make a login for it at the broker, and give that with --username and --password-file, or "
    "--certificate and --private-key. To hand it your own, add --share-login."
)


@dataclass(frozen=True)
class Credentials:
    """Someone's own login at the broker, in place of the host's. PEM is text or a path."""

    username: str | None = None
    password: str | None = field(default=None, repr=False)
    certificate: str | None = None
    private_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class LoginChoice:
    """The login that the user chose: its own credentials, the owner's login, or neither."""

    credentials: Credentials | None = None
    share: bool = False

    def __post_init__(self) -> None:
        if self.credentials is not None and self.share:
            raise InputError("--share-login hands out your own login. Give no other with it.")

    @property
    def is_given(self) -> bool:
        return self.credentials is not None or self.share

    def or_existing(self, config: Mapping[str, Any], owners: Broker | None) -> "LoginChoice":
        """If no login was given, keep the one in an earlier `config`, unless it is the owner's."""
        user = user_in(config)
        if self.is_given or owners is None or user is None:
            return self
        is_own = any(user) and user != (owners.username, owners.certificate)
        return LoginChoice(Credentials()) if is_own else self

    def at(self, owners: Broker, holder: str) -> Broker:
        """Return the owner's broker with the login for `holder`."""
        if self.credentials is not None:
            return replace(owners, **asdict(self.credentials)).inlined()
        if owners.has_login and not self.share:
            raise InputError(f"{holder} needs a login at {owners.url}. {GIVE_A_LOGIN}")
        return owners

    def refuse_at_hub(self) -> None:
        if self.is_given:
            raise InputError(
                "The hub's broker takes only the logins that edgeship makes. Give none."
            )


def user_in(config: Mapping[str, Any]) -> tuple[str | None, str | None] | None:
    """The username and the certificate in a config's broker table, if it has that table."""
    table = config.get("broker")
    return (table.get("username"), table.get("certificate")) if isinstance(table, dict) else None
