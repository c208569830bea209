"""`python -m benchmarks [NAME]...` runs the benchmarks, each in a process of its own."""

import subprocess
import sys

NAMES = (
    "speed",
    "camera",
    "detection",
    "limits",
    "robustness",
    "race",
    "turnaround",
    "deployment",
    "serving",
    "transfer",
    "finetune",
    "retrains",
    "field",
    "tunnel",
    "fleet",
    "year",
    "removed_names",
    "toolbox",
    "forms",
)
# The module of each benchmark that is not named after it.
_MODULES = {"forms": "graph_growth"}

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if not set(chosen) <= set(NAMES):
        sys.exit(f"Choose from: {', '.join(NAMES)}.")
    modules = (f"benchmarks.{_MODULES.get(name, name)}" for name in chosen)
    statuses = [subprocess.call([sys.executable, "-m", module]) for module in modules]
    sys.exit(any(statuses))
