import pytest

from host_tools.toolbox.conversion import convert
from tests.host_tools.toolbox.models import CUBE_SAMPLES, cubes


@pytest.fixture(scope="session")
def int8_tflite(tmp_path_factory):
    path = tmp_path_factory.mktemp("tflite") / "cubes.tflite"
    return convert(cubes(), path, to="tflite", samples=CUBE_SAMPLES)
