"""Generates the reference pages from the code. Run `python -m tests.reference` to rewrite them.

Each module here renders one page of docs/reference. A page must come out the same on every machine,
so nothing in it may depend on what is installed.
"""

from tests.reference import commands, limits, packages, python, variants
from tests.tools import ROOT

PAGES = {
    ROOT / "docs/reference" / f"{module.__name__.rpartition('.')[2]}.md": module.render
    for module in (commands, limits, packages, python, variants)
}
