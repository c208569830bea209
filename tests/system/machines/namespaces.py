"""A board and a laptop, each in its own network namespace, joined by one cable.

The board is this system under an overlay in memory, so nothing that it does outlasts the test.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

from sdk.base.process import python_command
from tests.doubles import jetson, systemctl
from tests.processes import eventually
from tests.system.machines import openssh
from tests.system.machines.wheels import wheel_folder, write_wheel
from tests.tools import ROOT, missing, program

PASSWORD = "correct horse 'battery'"
SITE = "/usr/lib/python3/dist-packages"

# $1 is an empty folder, $2 the project, $3 the wheels. The shell stays, to reap orphans.
_BOOT = f"""set -e
mount -t tmpfs board "$1"; cd "$1"; mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work board root
mount --rbind /dev root/dev; mount -t proc proc root/proc; mount -t sysfs -o ro sys root/sys
for hidden in /run /tmp /home /root /opt /srv /usr/local {SITE} "$2"; do
    [ ! -d "root$hidden" ] || mount -t tmpfs -o mode=755 hidden "root$hidden"
done
chmod 1777 root/tmp
mkdir -p root/srv/wheels root/srv/ssh root/run/sshd root/run/systemd/system
cp "$3"/*.whl root/srv/wheels
hostname cam-1
exec chroot root sh -c 'echo ready; read line'
"""
_CLEAN = """set -e
rm -rf /etc/xdg/pip /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/* \
    /var/lib/apt/lists/* /etc/resolv.conf /usr/bin/systemctl /usr/bin/journalctl
ln -s systemctl /usr/bin/journalctl
useradd --create-home --shell /bin/bash --groups sudo me
ip link set lo up; ip address add 192.0.2.2/24 dev cable; ip link set cable up
"""


class Board(ExitStack):
    """`me@cam-1`, whose sudo asks for PASSWORD."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def boot(self):
        if os.geteuid() or subprocess.run(["unshare", "-mn", "true"], check=False).returncode:
            missing("the right to make namespaces")
        sshd, _ = program("sshd"), program("sudo")
        (self.folder / "board").mkdir()
        namespaces = ("-mnup", "--fork", "--kill-child")
        arguments = (self.folder / "board", ROOT, wheel_folder())
        [self._init] = self._hold(*namespaces, "sh", "-c", _BOOT, "sh", *arguments).children()
        self._laptop = self._hold("-n", "sh", "-c", "echo ready; read line")
        self.on_laptop(
            f"ip link set lo up; ip link add cable type veth peer cable netns {self._init.pid}; "
            "ip address add 192.0.2.1/24 dev cable; ip link set cable up"
        )
        self.run(_CLEAN)
        self.run("chpasswd", input=f"me:{PASSWORD}\n")
        self.path("/etc/hosts").write_text("127.0.0.1 localhost cam-1\n")
        pip_settings = "[global]\nno-index = true\nfind-links = /srv/wheels\n"
        self.path("/etc/pip.conf").write_text(pip_settings)
        shutil.copy(systemctl.__file__, self.path("/usr/bin/systemctl"))
        self.path("/usr/bin/systemctl").chmod(0o755)

        openssh.make_keys(self.folder)
        for name in ("host_key", "user_key.pub"):
            shutil.copy(self.folder / name, self.path("/srv/ssh"))
        self.path("/srv/ssh/config").write_text(openssh.server_config("/srv/ssh"))
        self.run(f"{sshd} -f /srv/ssh/config -E /run/sshd.log")
        eventually(lambda: "listening" in self.path("/run/sshd.log").read_text())
        self.configure_ssh()
        return self

    def configure_ssh(self, *settings):
        path = openssh.client_path(self.folder, {"cam-1": ["HostName 192.0.2.2", *settings]})
        self.laptop_environment = {**os.environ, "PATH": path}

    def become_a_jetson(self):
        """JetPack 6, with TensorRT and a GPU build of ONNX Runtime for the system's Python."""
        release = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64"
        self.path("/etc/nv_tegra_release").write_text(release)
        doubles = Path(jetson.__file__).parent
        folders = ["common", "tensorrt_site", "board_ort"]
        for name in folders:
            shutil.copytree(doubles / name, self.path("/opt/jetpack") / name)
        self.run(
            "cd /srv/wheels; python3 $(ls pip-*)/pip install -q --no-deps "
            "--target /opt/jetpack/cpu onnxruntime"
        )
        variables = {k: v for k, v in jetson.environment().items() if k != "PYTHONPATH"}
        lines = [f"/opt/jetpack/{name}" for name in (*folders, "cpu")]
        lines.append(f"import os; os.environ.update({variables!r})")
        self.path(f"{SITE}/jetpack.pth").write_text("\n".join(lines))
        source = doubles / "cuda_python"
        files = {str(each.relative_to(source)): each.read_text() for each in source.rglob("*.py")}
        wrong = {"cuda/__init__.py": "raise ImportError('bindings for another CUDA')"}
        write_wheel(self.path("/srv/wheels"), "cuda_python", "12.6.2", files)
        write_wheel(self.path("/srv/wheels"), "cuda_python", "13.0.0", wrong)

    def path(self, name):
        return Path(f"/proc/{self._init.pid}/root{name}")

    def run(self, script, user="root", status=0, **options):
        """A shell's output and errors."""
        enter = ["nsenter", "-t", str(self._init.pid), "-m", "-n", "-u", "-p", "-r", "-w"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"]
        result = subprocess.run(
            [*enter, *become, "sh", "-c", f"cd; {script}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=580,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            **options,
        )
        assert result.returncode == status, result.stdout
        return result.stdout.strip()

    def on_laptop(self, script):
        subprocess.run(self._from_laptop("sh", "-ec", script), check=True)

    def edge_command(self, *arguments):
        return self._from_laptop(*python_command("host_tools.cli.main", *map(str, arguments)))

    def edge(self, *arguments, status=0, input="", **options):
        result = subprocess.run(
            self.edge_command(*arguments),
            capture_output=True,
            text=True,
            input=input,
            timeout=900,
            env=self.laptop_environment,
            **options,
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def _from_laptop(self, *command):
        return [program("nsenter"), "-t", str(self._laptop.pid), "-n", *command]

    def _hold(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen([program("unshare"), *command], **pipes))
        assert process.stdout.readline() == b"ready\n"
        return psutil.Process(process.pid)
