"""Turns a test into a CI job."""

from host_tools.enrolment.keys import add_key


def become_ci_job(rig, monkeypatch):
    """From here on there is an empty `EDGE_HOME`, and one secret."""
    add_key("ci", rig.folder / "ci.key")
    monkeypatch.setenv("EDGE_KEY", (rig.folder / "ci.key").read_text())
    monkeypatch.setenv("EDGE_HOME", str(rig.folder / "ci-home"))
