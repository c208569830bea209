import pytest

from host_tools.fleet.home import Fleet
from sdk.errors import InputError


def test_a_home_that_cannot_be_made_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "file"))
    with pytest.raises(InputError, match="EDGE_HOME chooses"):
        Fleet.open()
