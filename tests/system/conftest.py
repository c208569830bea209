import pytest

from tests.system.rig import Rig


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as started:
        yield started
