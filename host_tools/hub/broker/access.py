"""Decides who may read and write which topics at the hub's broker. No I/O.

The rules are an allow list, made from the records that the root key signed. So a login that is
revoked, or was never enrolled, has no rule at all.
"""

from collections.abc import Iterable, Mapping

from host_tools.fleet.devices import Device
from host_tools.hub.broker.certificates import Role, login_name
from sdk.base.formats import is_digest
from sdk.protocol.channels import DEVICE_ONLY, FROM_DEVICE, TO_DEVICE
from sdk.protocol.records import DEPLOY, JOIN, WATCH, Grant
from sdk.protocol.topics import Topics

# For each login, lines such as "read TOPIC".
Rules = Mapping[str, tuple[str, ...]]


def access_rules(
    topics: Topics, admins: Iterable[str], grants: Iterable[Grant], devices: Iterable[Device]
) -> Rules:
    rules: dict[str, tuple[str, ...]] = dict.fromkeys(admins, (f"readwrite {_all(topics)}",))
    for grant in grants:
        if not grant.revoked and is_digest(grant.key):
            role: Role = "token" if grant.role == JOIN else "operator"
            rules[login_name(role, grant.key)] = _of_grant(topics, grant)
    for device in devices:
        if is_digest(device.key):
            login = login_name("device", device.key)
            rules[login] = rules.get(login, ()) + _of_device(topics, device.name)
    return rules


def changed_logins(before: Rules, after: Rules) -> set[str]:
    return {login for login in {*before, *after} if before.get(login) != after.get(login)}


def render_rules(rules: Rules) -> str:
    """Return the rules as the text of Mosquitto's `acl_file`."""
    return "".join(
        f"user {login}\n" + "".join(f"topic {rule}\n" for rule in own) + "\n"
        for login, own in rules.items()
    )


def _of_device(topics: Topics, name: str) -> tuple[str, ...]:
    return (
        f"read {topics.keys}",
        *(f"read {topics.of(name, channel)}" for channel in TO_DEVICE),
        *(f"write {topics.of(name, channel)}" for channel in FROM_DEVICE),
        *(f"readwrite {topics.of(name, channel)}" for channel in DEVICE_ONLY),
    )


def _of_grant(topics: Topics, grant: Grant) -> tuple[str, ...]:
    if grant.role == JOIN:
        token = grant.fingerprint
        read = (topics.keys, topics.admission(token, "+"))
        return *(f"read {topic}" for topic in read), f"write {topics.join_requests(token)}"
    watching = (f"read {_all(topics)}", f"write {topics.echo('+')}")
    if grant.role == DEPLOY:
        # `+/request` and `+/piece` include the hub's.
        written = [topics.of("+", channel) for channel in TO_DEVICE]
        written += [f"{topics.prefix}/{topics.fleet}/_fleet/#", topics.discovery("+")]
        return *watching, *(f"write {topic}" for topic in written)
    return watching if grant.role == WATCH else ()


def _all(topics: Topics) -> str:
    return f"{topics.prefix}/{topics.fleet}/#"
