"""Builds the virtual machine's kernel and disk from Debian's packages, once."""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sdk.base.locks import locked
from tests.system.machines.debian import unpack
from tests.system.machines.wheels import wheel_folder
from tests.tools import CACHE, program

# These addresses exist only inside QEMU.
NETWORK, _ADDRESS, FORWARDED = "192.0.2.0/24", "192.0.2.15/24", "192.0.2.100:1883"
BROKER_PORT = 1883

_PACKAGES = (
    *("systemd", "python3", "libstdc++6", "passwd", "dash", "coreutils"),
    *("base-files", "base-passwd", "mount", "util-linux", "busybox-static"),
)
# In the order of loading. NVMe would need no module, but QEMU 7.2 loses some of its commands.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("failover", "net_failover", "virtio_net", "virtio_blk"),
)
_INIT = f"""\
#!/busybox sh
for each in {" ".join(_MODULES)}; do /busybox insmod /$each.ko; done
/busybox mkdir -p /dev /root
/busybox mount -t devtmpfs none /dev
/busybox mount -t ext4 -o commit=3600,noauto_da_alloc /dev/vda /root
exec /busybox switch_root /root /sbin/init
"""
_UNITS = {
    "check.service": """\
[Service]
WorkingDirectory=/check
ExecStart=/usr/bin/python3 -u guest.py
""",
    "link.socket": f"[Socket]\nListenStream=127.0.0.1:{BROKER_PORT}\n",
    "link.service": f"""\
[Service]
ExecStartPre=/bin/busybox ip address add {_ADDRESS} dev eth0
ExecStartPre=/bin/busybox ip link set eth0 up
ExecStart=/lib/systemd/systemd-socket-proxyd {FORWARDED}
""",
}
# Each unit takes about a second of every boot, and these do nothing for the agent.
_MASKED = (
    *("getty.target", "timers.target", "ldconfig.service", "modprobe@.service"),
    *("dev-hugepages.mount", "dev-mqueue.mount", "sys-kernel-debug.mount"),
    *("sys-kernel-tracing.mount", "proc-sys-fs-binfmt_misc.automount"),
    *(f"systemd-{name}.service" for name in ("journal-flush", "journal-catalog-update", "binfmt")),
    *(f"systemd-{name}.service" for name in ("random-seed", "remount-fs", "sysusers")),
    *(f"systemd-{name}.service" for name in ("update-utmp", "update-utmp-runlevel", "sysctl")),
    *(f"systemd-{name}.service" for name in ("user-sessions", "tmpfiles-setup-dev", "logind")),
)


def image():
    """A folder with `kernel`, `initrd`, `disk` and `busybox`."""
    wheels = wheel_folder()
    recipe = hashlib.sha256(Path(__file__).read_bytes() + wheels.name.encode()).hexdigest()
    folder = CACHE / f"vm-{recipe[:8]}"
    with locked(CACHE / "vm.lock", timeout=1800):
        if not (folder / "kernel").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _build(folder, wheels)
    return folder


def _build(folder, wheels):
    work = folder / "work"
    root = work / "root"
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    (work / "archives/partial").mkdir(parents=True)
    (work / "status").touch()
    # As if nothing were installed, so that every dependency is fetched; nothing gets installed.
    apt = [program("apt-get"), "-qq", "-o", "APT::Sandbox::User=root", "-o", f"Dir::Cache={work}"]
    apt += ["-o", f"Dir::State::status={work / 'status'}"]
    subprocess.run([*apt, "-yd", "--no-install-recommends", "install", *_PACKAGES], check=True)
    for package in (work / "archives").glob("*.deb"):
        unpack(package, root)
    _configure(root)
    _add_wheels(root, wheels)

    needs = subprocess.check_output(["apt-cache", "depends", "linux-image-cloud-amd64"], text=True)
    subprocess.run([*apt, "download", re.search(r"Depends: (\S+)", needs)[1]], cwd=work, check=True)
    unpack(next(work.glob("linux-image*.deb")), work)
    _write_initrd(folder / "initrd", work, root / "bin/busybox")
    make = [program("mke2fs"), "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", root]
    subprocess.run([*make, folder / "disk", "4G"], check=True)
    shutil.copy(root / "bin/busybox", folder)
    next(work.glob("boot/vmlinuz*")).rename(folder / "kernel")
    shutil.rmtree(work)


def _write_initrd(path, work, busybox):
    (files := work / "initrd").mkdir()
    for each in (busybox, *(next(work.glob(f"lib/modules/**/{it}.ko")) for it in _MODULES)):
        shutil.copy(each, files)
    (files / "init").write_text(_INIT)
    (files / "init").chmod(0o755)
    names = "".join(f"{each.name}\n" for each in files.iterdir()).encode()
    command = [program("cpio"), "--quiet", "-o", "-H", "newc", "-R", "0:0"]
    path.write_bytes(subprocess.check_output(command, input=names, cwd=files))


def _configure(root):
    units = root / "etc/systemd/system"
    for name in ("proc", "sys", "dev", "run", "tmp", "opt", "check"):
        (root / name).mkdir(exist_ok=True)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    (root / "etc/machine-id").write_text("1" * 32 + "\n")
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\n")
    (root / "sbin/init").symlink_to("/lib/systemd/systemd")
    shutil.rmtree(root / "lib/systemd/system-generators")
    for name in ("systemd", "systemd-network"):  # They name users that nothing has made.
        (root / f"lib/tmpfiles.d/{name}.conf").unlink()
    for name, text in _UNITS.items():
        (units / name).write_text(text)
    for name in _MASKED:
        (units / name).symlink_to("/dev/null")
    (units / "multi-user.target.wants").mkdir()
    for name in ("check.service", "link.socket"):
        (units / "multi-user.target.wants" / name).symlink_to(f"../{name}")


def _add_wheels(root, wheels):
    """Unpacked and compiled here, which under emulation would take many minutes."""
    [site] = (root / "usr/lib").glob("python3.*")
    pip = [sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "install", "-q"]
    target = root / "usr/local/lib" / site.name / "dist-packages"
    options = ["--no-deps", "--no-index", "--no-compile", "--target", target]
    subprocess.run([*pip, *options, *wheels.glob("*.whl")], check=True)
    compile_all = ["-m", "compileall", "-qf", "--invalidation-mode", "unchecked-hash", "-s", root]
    subprocess.run(["/usr/bin/python3", *compile_all, "-p", "/", site, target], check=True)
