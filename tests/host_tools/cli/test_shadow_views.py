"""What the status says of a shadow whose live calls run on another variant than its winner."""

import pytest

from host_tools.monitoring.shadows import ShadowStatus, with_findings
from sdk.findings import Findings, LiveComparison
from sdk.metrics import Figures
from sdk.store.race_results import Candidate


@pytest.mark.parametrize(("provider", "is_said"), [("cpu", False), ("tensorrt", True)])
def test_a_stand_in_for_an_accelerator_is_named(provider, is_said):
    winner = Candidate(variant="onnx-fp32", provider=provider, verdict="selected")
    found = LiveComparison(version="v", variant="onnx-fp32", calls=1)
    live = Figures(version="a", health="healthy", findings=Findings(shadow=found))
    shadow = with_findings(ShadowStatus("v", "shadow", None, winner), live, None, is_installed=True)
    assert (f"on the CPU, while apps would get onnx-fp32 on {provider}." in shadow.text) == is_said
