"""One module for each group of commands, with a `typer.Typer` named `app`.

They import the API inside each command, so that `edge --help` loads no runtime.
"""
