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
    "tunnel",
    "fleet",
    "removed_names",
    "toolbox",
    "forms",
)

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if not set(chosen) <= set(NAMES):
        sys.exit(f"Choose from: {', '.join(NAMES)}.")
    statuses = [subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]) for name in chosen]
    sys.exit(any(statuses))
