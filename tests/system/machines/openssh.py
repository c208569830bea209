"""A real OpenSSH server, and an `ssh` that reads a test's config in place of the user's."""

import os
import shlex
import subprocess

from tests.tools import program


def make_keys(folder):
    for name in ("host_key", "user_key"):
        command = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(command, check=True)


def server_config(folder, *settings):
    """`folder` is where the server finds the keys."""
    lines = [*settings, f"HostKey {folder}/host_key", f"AuthorizedKeysFile {folder}/user_key.pub"]
    return "\n".join([*lines, "StrictModes no", "UsePAM no", "PidFile none", "PermitUserRC no", ""])


def client_path(folder, hosts):
    """A PATH whose `ssh` knows only `hosts`: settings by name. It logs its command lines."""
    (folder / "known_hosts").write_text(f"board {(folder / 'host_key.pub').read_text()}")
    common = [f"IdentityFile {folder}/user_key", f"UserKnownHostsFile {folder}/known_hosts"]
    common += ["HostKeyAlias board", "IdentityAgent none", "StrictHostKeyChecking yes"]
    blocks = [[f"Host {name}", *lines] for name, lines in {**hosts, "*": common}.items()]
    (folder / "ssh_config").write_text("".join(f"{line}\n" for block in blocks for line in block))
    wrapper = folder / "bin/ssh"
    wrapper.parent.mkdir(exist_ok=True)
    ssh = shlex.join([program("ssh"), "-F", str(folder / "ssh_config")])
    log = shlex.quote(str(folder / "command_lines"))
    if not wrapper.exists():
        wrapper.write_text(f'#!/bin/sh\nprintf "%s\\n" "$*" >>{log}\nexec {ssh} "$@"\n')
        wrapper.chmod(0o755)
    return f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"
