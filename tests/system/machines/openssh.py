"""A real OpenSSH server, and an `ssh` that reads a test's config in place of the user's."""

import os
import shlex
import subprocess
from pathlib import Path

from tests.processes import Process, eventually, is_listening
from tests.tools import program


def make_keys(folder):
    for name in ("host_key", "user_key"):
        command = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(command, check=True)


def server_config(folder, *settings):
    """`folder` is where the server finds the keys."""
    lines = [*settings, f"HostKey {folder}/host_key", f"AuthorizedKeysFile {folder}/user_key.pub"]
    return "\n".join([*lines, "StrictModes no", "UsePAM no", "PidFile none", "PermitUserRC no", ""])


class LoopbackServer(Process):
    """It lets in only the key in `folder`, as the user who runs it."""

    def __init__(self, folder, port):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(
                exist_ok=True
            )  # Its empty chroot, which its service would make.
        make_keys(folder)
        settings = (f"ListenAddress 127.0.0.1:{port}", "PasswordAuthentication no")
        (folder / "sshd_config").write_text(server_config(folder, *settings))
        command = [program("sshd"), "-D", "-e", "-f", folder / "sshd_config"]
        super().__init__(command, folder / "sshd.log")
        self.port = port

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self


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
