"""Stand-ins for a Coral's Edge TPU, its Python packages and its compiler.

The "compiled" file holds the model it was made from, which the "Edge TPU" runs with LiteRT on the
CPU. They prove nothing about what the real compiler maps, or a real Edge TPU's speed or rounding.
"""

import os
import shlex
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def environment(folder, *, connected=True, opens=True, compiler=True, maps="all"):
    """Variables that turn a new process into a Coral. Add them to its environment.

    Processes that were given the same `folder` share one Edge TPU. The compiler `maps` "all",
    "none", or everything before the first operator of a kind such as "MEAN"; "crash" makes it
    fail. The Edge TPU remembers its last few answers, so it wins a race on any model that takes
    the CPU longer than a call's overhead. With `opens=False`, it is connected but never opens.
    """
    device = Path(folder) / "dev/apex_0"
    if connected:
        device.parent.mkdir(parents=True, exist_ok=True)
        device.touch()
        (Path(folder) / "sys/class/apex/apex_0").mkdir(parents=True, exist_ok=True)
    paths = [str(_HERE / "site"), os.environ.get("PYTHONPATH")]
    command = [sys.executable, str(_HERE / "compiler.py"), "--maps", maps]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "DOUBLE_EDGETPU": str(device) if connected else "",
        "DOUBLE_EDGETPU_OPENS": "1" if opens else "",
        "EDGE_EDGETPU_COMPILER": shlex.join(command) if compiler else "",
    }
