"""How to install an optional part of edgeship."""


def install_command(extra: str) -> str:
    # By path: the name `edgeship` is on no package index.
    return f"in edgeship's folder, run: pip install '.[host,{extra}]'"
