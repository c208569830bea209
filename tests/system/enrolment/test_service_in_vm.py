"""The installer and the unit, under real systemd."""

import re
import shutil
from pathlib import Path

import pytest

from sdk.setup.wheel import WHEEL_NAME
from tests.system.machines import service_check, virtual
from tests.system.machines.wheels import write_broken_copy
from tests.system.rig import scaler_bundle
from tests.tools import edge


@pytest.mark.full
@pytest.mark.timeout(3000)
def test_the_service_from_installation_to_removal(tmp_path):
    files = tmp_path / "files"
    files.mkdir()
    edge("device", "add", "cam-1", "--target", "coral", "-o", files / "cam-1.toml")
    write_broken_copy(files / WHEEL_NAME, files / "broken" / WHEEL_NAME)
    shutil.copy(scaler_bundle(tmp_path, 2), files / "scaler.edge")
    shutil.copy(service_check.__file__, files / "main.py")

    with virtual.Machine(tmp_path, files) as machine:
        said = machine.boot().run("python3 -u main.py")

    expected = re.findall(r'holds\("(.+)"\)', Path(service_check.__file__).read_text())
    assert re.findall(r"HOLDS (.+)", said) == expected, said
    assert expected[-1] == "uninstalled"
