"""PP-OCR as one release, typed as its README says."""

import pytest

from tests.reader import Reader
from tests.tools import ROOT

LABEL = ["Handle with care", "fragile LOT 2481", "Store below 25 degrees"]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_ocr_example_reads_its_label(tmp_path):
    page = (ROOT / "examples/ocr/README.md").read_text("utf-8")
    with Reader(tmp_path) as reader:
        [typed] = reader.follow(page)
    assert typed.stdout.splitlines()[-3:] == LABEL
    assert "\n".join(LABEL) in page
