import re

from sdk import limits
from tests.tools import ROOT

UNITS = {"": 1, "KiB": limits.KIB, "MiB": limits.MIB, "GiB": limits.GIB}


def test_the_manuals_table_has_every_limit_at_its_value():
    row = r"^\|[^|]+\| ([\d,]+) ?(\w*) \|[^|]+\| `(\w+)` \|$"
    rows = re.findall(row, (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    stated = [(name, int(number.replace(",", "")) * UNITS[unit]) for number, unit, name in rows]
    names = {name for name in vars(limits) if name.isupper()} - {"KIB", "MIB", "GIB"}
    assert sorted(stated) == sorted((name, getattr(limits, name)) for name in names)
