import re

from sdk import limits
from tests.tools import ROOT

UNITS = {"": 1, "s": 1, "KiB": limits.KIB, "MiB": limits.MIB, "GiB": limits.GIB}


def test_the_manuals_table_has_every_limit_at_its_value():
    row = r"^\|[^|]+\| ([\d,]+) ?(\w*)(?:/s)? \|[^|]+\| `(\w+)` \|$"
    rows = re.findall(row, (ROOT / "docs/limits.md").read_text("utf-8"), re.MULTILINE)
    stated = [(name, int(number.replace(",", "")) * UNITS[unit]) for number, unit, name in rows]
    held = {name: value for name, value in vars(limits).items() if name.isupper()}
    held["MAX_ONNX_BYTES"] += 1  # The table rounds it.
    assert stated == [(name, held[name]) for name in held if name not in ("KIB", "MIB", "GIB")]
