"""Runs the installer on a device, as root, over ssh. Secrets travel only on standard input."""

import io
import tarfile
from collections.abc import Callable, Mapping, Sequence

import msgspec

from host_tools.connection.ssh.client import MARK, Ssh
from sdk.base.paths import SYSTEM_ENVIRONMENT
from sdk.base.progress import Progress
from sdk.errors import EdgeError, InputError
from sdk.setup.installation import Installation
from sdk.setup.wheel import WHEEL_INSTALLER

# Takes a prompt, and returns what the user typed.
AskPassword = Callable[[str], str]

_INSTALL_SECONDS = 3 * 3600
_SUDO = "sudo -k -S -p ''"
_SURVEY = (
    'echo; if [ "$(id -u)" = 0 ]; then way=root; elif ! command -v sudo >/dev/null; then way=none; '
    f"elif sudo -k -n true 2>/dev/null; then way=free; else way=password; fi; echo {MARK}$way"
)
# The script is one line, as some login shells require. $1 is the Python to use, if one was named.
_INSTALL = "; ".join(
    (
        # Whatever sudo has left unread, up to the mark, is dropped.
        f'while read -r line && [ "$line" != {MARK} ]; do :; done',
        'folder=$(mktemp -d) && cd "$folder" || exit',
        "trap 'rm -rf \"$folder\"' EXIT; trap exit HUP INT PIPE TERM",
        "tar -xmf - || exit",
        f"python={SYSTEM_ENVIRONMENT.as_posix()}/bin/python",
        '[ -x "$python" ] || python=python3',
        "python=${1:-$python}",
        "shift",
        f'command -v "$python" >/dev/null || {{ echo {MARK}no python; exit; }}',
        f'answer=$("$python" -E -s {WHEEL_INSTALLER} --json "$@" </dev/null)',
        f'printf "\\n{MARK}%s\\n" "$answer"',
    )
)


class _Failure(msgspec.Struct):
    error: str | None = None
    status: int = 1


def run_installer(
    ssh: Ssh,
    files: Mapping[str, bytes],
    arguments: Sequence[str],
    python: str | None,
    ask_password: AskPassword | None,
    progress: Progress,
) -> Installation:
    """Run the installer in a private temporary folder on the device, which holds `files`."""
    sudo, password = _become_root(ssh, ask_password)
    progress(f"copying edgeship to {ssh.destination}")
    call = ssh.run(
        f'exec {sudo} sh -c "$@"',
        *(_INSTALL, "sh", python or "", *arguments),
        data=password + f"{MARK}\n".encode() + _archive(files),
        timeout=_INSTALL_SECONDS,
        heard=progress,
    )
    answer = call.marked[-1] if call.marked else ""
    if answer == "no python":
        raise InputError(
            f"{ssh.destination} has no {python or 'python3'}. Install Python 3.8 or later there, "
            "and name it with --python PATH."
        )
    try:
        failure = msgspec.json.decode(answer, type=_Failure)
        if failure.error is None:
            return msgspec.json.decode(answer, type=Installation)
    except msgspec.DecodeError:
        raise EdgeError(f"The installer failed on {ssh.destination}: {call.last_output}") from None
    kind = InputError if failure.status == 2 else EdgeError
    raise kind(f"On {ssh.destination}: {failure.error}")


def _become_root(ssh: Ssh, ask_password: AskPassword | None) -> tuple[str, bytes]:
    """Return the prefixes for a command and for its standard input that make it run as root."""
    survey = ssh.run(_SURVEY)
    way = survey.marked[-1] if survey.marked else None
    if way in ("root", "free"):
        return ("" if way == "root" else "sudo -n"), b""
    if way is None:
        raise EdgeError(f"{ssh.destination} does not run `sh`: {survey.last_output}. Is it Linux?")
    if way == "none":
        raise InputError(f"{ssh.destination} has no sudo. Log in as root, or enrol with -o FILE.")
    if ask_password is None:
        raise InputError(
            f"sudo on {ssh.destination} wants a password, and there is no terminal to ask on. "
            "Give it with --sudo-password-file FILE."
        )
    tried: list[bytes] = []
    for _ in range(3):
        password = f"{ask_password(f'[sudo] password on {ssh.destination}: ')}\n".encode()
        if password in tried:  # Repeating a wrong password risks locking the account.
            break
        tried.append(password)
        attempt = ssh.run(f"exec {_SUDO} true", data=password)
        if attempt.status == 0:
            return _SUDO, password
    raise InputError(f"sudo on {ssh.destination} refused: {attempt.last_output}")


def _archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o600
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()
