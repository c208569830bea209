"""Debian under real systemd, in QEMU's software emulation, with no network."""

import hashlib
import re
import shutil
import subprocess
import sys

from sdk.base.locks import locked
from tests.system.machines.debian import unpack
from tests.system.machines.wheels import wheel_folder
from tests.tools import CACHE, program

_PACKAGES = (
    *("systemd", "python3", "libstdc++6", "passwd", "dash", "coreutils"),
    *("base-files", "base-passwd", "mount", "util-linux"),
)
_CHECK = """\
[Unit]
After=basic.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
WorkingDirectory=/check
ExecStart=/usr/bin/python3 -u /check/main.py
StandardOutput=tty
TTYPath=/dev/ttyS0
"""


def boot(files, folder, timeout):
    """Run `main.py`, one of `files`, as root. Gives all that the console showed."""
    qemu, image, extra = program("qemu-system-x86_64"), _image(), folder / "extra"
    shutil.copytree(files, extra / "check")
    (extra / "etc/systemd/system").mkdir(parents=True)
    (extra / "etc/systemd/system/check.service").write_text(_CHECK)
    initrd, console = folder / "initrd", folder / "console"
    shutil.copy(image / "root.cpio", initrd)
    _pack(extra, initrd)
    boot_options = "console=ttyS0 quiet panic=-1 systemd.unit=check.service systemd.firstboot=off"
    try:
        subprocess.run(
            [
                *(qemu, "-accel", "tcg", "-cpu", "Nehalem", "-m", "2560", "-no-reboot"),
                *("-nic", "none", "-vga", "none", "-display", "none", "-monitor", "none"),
                *("-serial", f"file:{console}", "-kernel", image / "kernel", "-initrd", initrd),
                *("-append", f"{boot_options} systemd.show_status=no no_timer_check"),
            ],
            check=True,
            timeout=timeout,
        )
    finally:
        initrd.unlink()
    return console.read_text(errors="replace")


def _image():
    wheels = wheel_folder()
    image = CACHE / f"vm-{hashlib.sha256(repr((_PACKAGES, wheels.name)).encode()).hexdigest()[:8]}"
    with locked(CACHE / "vm.lock", timeout=1800):
        if not (image / "kernel").exists():
            shutil.rmtree(image, ignore_errors=True)
            _build(image, wheels)
    return image


def _build(image, wheels):
    work = image / "work"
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
    for name in ("proc", "sys", "dev", "run", "tmp", "opt"):
        (root / name).mkdir(exist_ok=True)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    (root / "etc/machine-id").touch()
    (root / "init").symlink_to("lib/systemd/systemd")
    # Unpacked and compiled here, which under emulation would take many minutes.
    [site] = (root / "usr/lib").glob("python3.*")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        "/usr/bin/python3",
        "install",
        "-q",
        "--no-deps",
    ]
    target = root / "usr/local/lib" / site.name / "dist-packages"
    subprocess.run([*pip, "--no-index", "--target", target, *wheels.glob("*.whl")], check=True)
    compile_all = ["-m", "compileall", "-qf", "--invalidation-mode", "unchecked-hash", site]
    subprocess.run(["/usr/bin/python3", *compile_all], check=True)
    _pack(root, image / "root.cpio")

    needs = subprocess.check_output(["apt-cache", "depends", "linux-image-cloud-amd64"], text=True)
    subprocess.run([*apt, "download", re.search(r"Depends: (\S+)", needs)[1]], cwd=work, check=True)
    unpack(next(work.glob("linux-image*.deb")), work)
    next(work.glob("boot/vmlinuz*")).rename(image / "kernel")
    shutil.rmtree(work)


def _pack(folder, archive):
    """Append to `archive`: the kernel unpacks one after the other."""
    names = subprocess.check_output(["find", ".", "-print0"], cwd=folder)
    command = [program("cpio"), "--quiet", "-0", "-o", "-H", "newc", "-R", "0:0"]
    with archive.open("ab") as file:
        subprocess.run(command, input=names, cwd=folder, stdout=file, check=True)
