"""Debian under real systemd, in QEMU's software emulation, on an ext4 disk.

Its network ends inside QEMU. All that it can reach is one port of this computer's loopback.
"""

import json
import socket
import subprocess
from pathlib import Path

from tests.system.machines import guest
from tests.system.machines.virtual_image import FORWARDED, NETWORK, image
from tests.tools import program

_BOOT_SECONDS = 900
_KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1",
    # With fixed addresses, QEMU translates a library once and not for each process.
    "no_timer_check mitigations=off norandmaps cryptomgr.notests",
    # Emulation is so slow that the kernel's own writing back would hide every missing flush.
    # The disk's mount options put that off too.
    "sysctl.vm.dirty_writeback_centisecs=0",
    "systemd.unit=multi-user.target systemd.firstboot=off systemd.show_status=no",
    # The log then outlives a power cut, with no flush by the journal.
    "systemd.journald.forward_to_console=1",
)


class Machine:
    """Its /check holds `files`, and its own `BROKER_PORT` leads to this computer's `port`.

    It works on a copy of `disk`, which is by default a system that has never booted.
    """

    def __init__(self, folder, files=None, port=None, disk=None):
        self.folder, self.port, self.disk = folder, port, folder / "disk"
        self._image, self._qemu, self._line = image(), None, None
        copy = ["cp", "--sparse=always", disk or self._image / "disk", self.disk]
        subprocess.run(copy, check=True)
        if disk is None:
            self._add(files)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cut_power()
        self.disk.unlink(missing_ok=True)

    def boot(self):
        network = ("-nic", "none")
        if self.port:
            relay = f"{self._image / 'busybox'} nc 127.0.0.1 {self.port}"
            closed = f"restrict=on,ipv6=off,net={NETWORK},guestfwd=tcp:{FORWARDED}-cmd:{relay}"
            network = ("-netdev", f"user,id=link,{closed}")
            network += ("-device", "virtio-net-pci,netdev=link,romfile=")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._qemu = subprocess.Popen(
                [
                    *(program("qemu-system-x86_64"), "-accel", "tcg", "-cpu", "Nehalem"),
                    # Its clock counts instructions, so no time limit ends because we are busy.
                    *("-icount", "shift=0,sleep=on"),
                    *("-m", "2560", "-no-reboot", "-nodefaults", "-display", "none"),
                    *("-drive", f"if=virtio,format=raw,cache=unsafe,file={self.disk}"),
                    *network,
                    *("-chardev", f"file,id=console,append=on,path={self.folder / 'console'}"),
                    *("-chardev", f"socket,id=line,fd={theirs.fileno()}"),
                    *("-serial", "chardev:console", "-serial", "chardev:line"),
                    *("-kernel", self._image / "kernel", "-initrd", self._image / "initrd"),
                    *("-append", " ".join(_KERNEL_OPTIONS)),
                ],
                pass_fds=[theirs.fileno()],
            )
            self._line = ours.dup()
        self._answer(_BOOT_SECONDS)
        return self

    def cut_power(self):
        """Whatever the machine has not flushed to its disk is lost."""
        if self._qemu is not None:
            self._qemu.kill()
            self._qemu.wait()
            self._line.close()
            self._qemu = None

    def call(self, function, *arguments, timeout=2400):
        """Call `function` as root in the machine, whose /check must hold its file."""
        module = function.__module__.rpartition(".")[2]
        self._line.sendall(json.dumps([module, function.__name__, arguments]).encode() + b"\n")
        return self._answer(timeout)

    def run(self, command, timeout=2400):
        """Run a shell command as root in /check. Gives its output."""
        return self.call(guest.shell, command, timeout=timeout)

    @property
    def console(self):
        """What the kernel and the journal have said in every boot."""
        return (self.folder / "console").read_text(errors="replace")

    def _add(self, files):
        paths = sorted(files.rglob("*")) if files else []
        added = {"guest.py": Path(guest.__file__), **{it.relative_to(files): it for it in paths}}
        script = "".join(
            f'mkdir "/check/{name}"\n' if path.is_dir() else f'write "{path}" "/check/{name}"\n'
            for name, path in added.items()
        )
        command = [program("debugfs"), "-w", "-f", "-", self.disk]
        subprocess.run(command, input=script, text=True, capture_output=True, check=True)

    def _answer(self, timeout):
        self._line.settimeout(timeout)
        try:
            with self._line.makefile("rb") as lines:
                answer = json.loads(lines.readline())
        except (OSError, ValueError) as error:
            answer = {"error": f"The machine does not answer: {error}"}
        assert "error" not in answer, f"{self.console[-6000:]}\n{answer['error']}"
        return answer["result"]
