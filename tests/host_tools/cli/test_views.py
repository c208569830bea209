import dataclasses

from host_tools.cli.output import PlainConsole
from host_tools.cli.views.monitor import render_status
from host_tools.cli.views.race import describe_placement, describe_winner
from host_tools.monitoring.status import DeviceStatus, ModelStatus, Status
from sdk.store.race_results import Candidate


def only(kind, **known):
    return kind(**{each.name: known.get(each.name) for each in dataclasses.fields(kind)})


def test_status_tells_a_rejected_update_from_the_version_that_serves(capsys):
    models = (
        only(ModelStatus, model="old", state="rejected", version="3f9a1c0e"),
        only(ModelStatus, model="new", state="rejected"),
    )
    device = only(DeviceStatus, name="cam-1", online=True, models=models)
    render_status(PlainConsole(), Status((device,)))
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cam-1 online old 3f9a1c0e update rejected" in rows
    assert "cam-1 online new none rejected" in rows


def test_a_runtime_is_named_unless_it_goes_without_saying():
    def words(runtime):
        each = Candidate(variant="v", runtime=runtime, provider="cpu", verdict="selected")
        return describe_winner(each), describe_placement(each)

    assert words("onnxruntime") == words("litert") == ("v on cpu", "cpu")
    assert words("another") == ("v on cpu with another", "another cpu")
