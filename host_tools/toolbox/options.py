"""Checks the keywords that `compare`, `quantize` and `convert` share."""

from host_tools.base.options import refuse_unknown
from host_tools.evaluation.options import EvaluationOptions, check_evaluation_options
from sdk.hardware.targets import find_target


def check_tool_options(options: EvaluationOptions, target: str = "local") -> None:
    refuse_unknown(options, EvaluationOptions)
    find_target(target)
    check_evaluation_options(options)
