"""The installer's first half: builds an environment, in which `activation` does the rest.

It runs from the bare wheel too, so it imports only the standard library.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from agent.service import environment
from agent.service.layout import INTERRUPTED_INSTALL, add_install_options
from agent.service.system import administering, say
from sdk.base.text import printable, read_text_file
from sdk.errors import EdgeError, InputError
from sdk.setup.wheel import check_package, own_wheel


def main(wheel: str) -> int:
    parser = argparse.ArgumentParser(description="Install or upgrade edgeship's systemd service.")
    parser.add_argument(
        "--json", action="store_true", help="Print the result as one JSON document."
    )
    add_install_options(parser)
    arguments = parser.parse_args()
    try:
        return install_and_show(arguments, Path(wheel).read_bytes())
    except (EdgeError, OSError) as error:
        status = 2 if isinstance(error, InputError) else 1
        if arguments.json:
            print(json.dumps({"error": str(error), "status": status}))
        else:
            say(f"Error: {error}")
        return status
    except KeyboardInterrupt:
        say(f"Interrupted. {INTERRUPTED_INSTALL}")
        return 130


def install_and_show(arguments: argparse.Namespace, wheel: bytes | None = None) -> int:
    """Install the agent. Return 0 once the service runs, whatever the doctor then finds."""
    packages = [str(check_package(path).absolute()) for path in arguments.package]
    order = {
        "config": read_text_file(arguments.config),
        "source": str(arguments.config),
        "target": arguments.target,
        "keep_key": arguments.keep_key,
        "packages": packages,
    }
    python, python_name = environment.choose_python(arguments.python)
    with administering():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        environment.adopt_pip_settings()
        try:
            folder = environment.build(python, python_name, wheel or own_wheel())
            answer = _activate(folder, order)
        finally:
            environment.delete_unused()
    lines = [json.dumps(answer["result"])] if arguments.json else map(printable, answer["lines"])
    sys.stdout.writelines(f"{line}\n" for line in lines)
    return 0


def _activate(folder: Path, order: dict[str, object]) -> Any:
    command = [str(folder / "bin/python"), "-I", "-m", "agent.service.activation"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
    try:
        output, _ = process.communicate(json.dumps(order).encode())
    finally:
        # After Ctrl-C it is putting the old agent back, and must be left to finish.
        while process.poll() is None:
            with contextlib.suppress(KeyboardInterrupt):
                process.wait()
    try:
        answer = json.loads(output)
    except ValueError:
        raise EdgeError(
            f"The new agent does not run on this device (status {process.returncode}); the lines "
            "above say why. If one was installed, it is as it was."
        ) from None
    if "error" in answer:
        raise (InputError if answer["bad_input"] else EdgeError)(answer["error"])
    return answer
