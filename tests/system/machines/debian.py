"""Unpacks Debian's packages into a folder, for any architecture. Nothing is installed."""

import platform
import subprocess
import tempfile
from pathlib import Path

from tests.tools import missing, program


def unpack_packages(root, release, architecture, *packages):
    """Unpack `packages` and all that they depend on, from a release such as "trixie"."""
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("lists/partial", "archives/partial", "none"):
            Path(folder, name).mkdir(parents=True)
        Path(folder, "status").touch()
        key = "/usr/share/keyrings/debian-archive-keyring.gpg"
        Path(folder, "list").write_text(f"deb [signed-by={key}] {_mirror()} {release} main\n")
        settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
            "Dir::Etc::SourceList": f"{folder}/list",
            "Dir::Etc::SourceParts": f"{folder}/none",
            "Dir::State::lists": f"{folder}/lists",
            "Dir::State::status": f"{folder}/status",
            "Dir::Cache": folder,
        }
        apt = [program("apt-get"), "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        download = ("install", "--yes", "--download-only", "--no-install-recommends")
        subprocess.run([*apt, *download, *packages], check=True)
        for package in Path(folder, "archives").glob("*.deb"):
            unpack(package, root)


def unpack(package, folder):
    data = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
    subprocess.run(["tar", "-x", "--keep-directory-symlink", "-C", folder], input=data, check=True)


def _mirror():
    """The mirror that this computer gets its own release from."""
    system = platform.freedesktop_os_release()
    if system["ID"] != "debian":
        missing("A mirror of Debian")
    command = [program("apt-get"), "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    listed = subprocess.check_output(
        [*command, f"Release: {system['VERSION_CODENAME']}"], text=True
    )
    return listed.split()[0]
