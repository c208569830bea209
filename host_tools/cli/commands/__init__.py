"""Each module here defines a group of commands on a `typer.Typer` named `app`.

A command calls its function as `host_tools.NAME(...)`, which imports it on first use, and imports
its view only when it runs. That way `edge --help` loads no runtime.
"""
