from contextlib import contextmanager

import pytest

from host_tools.enrolment.keys import add_key


@pytest.fixture
def operator(tmp_path, tmp_path_factory):
    """Acts as the holder of a key, in an empty home unless it is given one."""

    @contextmanager
    def holding(name, home=None, **options):
        if not (path := tmp_path / f"{name}.key").exists():
            add_key(name, path, **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGE_HOME", str(home or tmp_path_factory.mktemp(name)))
            patch.setenv("EDGE_KEY", path.read_text())
            yield

    return holding
