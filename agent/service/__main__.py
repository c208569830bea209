"""`sudo python3 edgeship-*.whl/agent/service --config FILE`: installs from the bare wheel.

Any Python must be able to read this file, so that an old one is refused by name.
"""

# ruff: noqa: UP032

import json
import os
import sys

if sys.version_info < (3, 8):  # noqa: UP036
    refusal = (
        "{} is Python {}.{}, and edgeship needs 3.8 or later. Install a newer one beside it, and "
        "name it with --python PATH (on the device itself, run the installer with it)."
    ).format(sys.executable, sys.version_info[0], sys.version_info[1])
    sys.stderr.write("Error: " + refusal + "\n")
    if "--json" in sys.argv:
        print(json.dumps({"error": refusal, "status": 2}))
    sys.exit(2)

wheel = sys.path[0] = os.path.dirname(os.path.dirname(os.path.abspath(sys.path[0])))  # noqa: PTH100, PTH120

from agent.service.bootstrap import main  # noqa: E402

sys.exit(main(wheel))
