"""Runs as root inside the virtual machine, and calls the functions that the test names."""

import importlib
import json
import os
import subprocess
import traceback
import tty


def shell(command):
    result = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def main():
    line = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
    tty.setraw(line)
    answer = {"result": "booted"}
    with os.fdopen(line, "rb") as requests, os.fdopen(line, "w", closefd=False) as answers:
        while True:
            print(json.dumps(answer), file=answers, flush=True)
            module, name, arguments = json.loads(requests.readline())
            try:
                answer = {"result": getattr(importlib.import_module(module), name)(*arguments)}
            except Exception:
                answer = {"error": traceback.format_exc()}


if __name__ == "__main__":
    main()
