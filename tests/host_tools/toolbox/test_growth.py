"""The work of the graph tools grows in step with the graph. It is counted, and never timed."""

import sys

import pytest

from benchmarks.graph_growth import COMMANDS, chain, without_fixed_costs


def steps_of(command, path):
    """Count Python's calls and lines, in libraries too. A search in a list may be lines alone."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        command(path)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("name", ["compare", "static", "static-jetson"])
def test_each_further_node_costs_the_same(tmp_path, name):
    paths = [chain(tmp_path / f"{nodes}.onnx", nodes) for nodes in (6, 24, 96)]
    with without_fixed_costs():
        COMMANDS[name](paths[0])  # It imports what it needs.
        least, small, large = (steps_of(COMMANDS[name], path) for path in paths)
    # The second step adds four times the nodes of the first. ONNX Runtime's quantizer gives 4.2.
    assert (large - small) / (small - least) == pytest.approx(4, abs=0.08)
