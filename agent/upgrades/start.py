"""`start.py FOLDER NOTE MODULE ...`: runs an agent from FOLDER, and notes why it crashed.

The launcher runs this file by its path, before any of edgeship is imported. The agent's child
processes take their code from the folder that its `sdk` came from.
"""

import contextlib
import importlib
import sys

if __name__ == "__main__":
    folder, note, module = (sys.argv.pop(1) for _ in range(3))
    if sys.path[0] == __file__.rpartition("/")[0]:
        del sys.path[0]
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        sys.exit(importlib.import_module(module).main())
    except Exception as error:
        with contextlib.suppress(OSError), open(note, "wb") as file:  # noqa: PTH123
            file.write(f"It crashed with {type(error).__name__}: {error}".encode(errors="replace"))
        raise
