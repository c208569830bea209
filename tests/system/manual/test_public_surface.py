"""A program that is written against a release keeps working in every later one."""

from tests import surface

_REWRITE = "Run `python -m tests.surface`."


def test_no_public_name_is_lost():
    listed = surface.PUBLIC.read_text().splitlines()
    assert sorted(set(listed) - set(surface.public_names())) == [], "Users rely on these."


def test_no_name_becomes_public_by_accident():
    listed = surface.PUBLIC.read_text().splitlines()
    added = sorted(set(surface.public_names()) - set(listed))
    assert added == [], f"These would have to last for good. If they should: {_REWRITE}"
