import dataclasses

from host_tools.cli.output import PlainConsole
from host_tools.cli.views.monitor import render_status
from host_tools.cli.views.parts.accuracy import AccuracyColumns, render_legend
from host_tools.cli.views.parts.race import describe_lag, describe_winner
from host_tools.cli.views.parts.units import latency_column, size_column
from host_tools.monitoring.model_status import ModelStatus
from host_tools.monitoring.status import DeviceStatus, Status
from sdk.bundle.manifest import Accuracy
from sdk.store.race_results import Candidate, describe_placement


def only(kind, **known):
    return kind(**{each.name: known.get(each.name) for each in dataclasses.fields(kind)})


def test_status_tells_a_rejected_update_from_the_version_that_serves(capsys):
    models = (
        only(ModelStatus, model="old", state="rejected", version="3f9a1c0e", app_versions=()),
        only(ModelStatus, model="new", state="rejected", app_versions=()),
    )
    device = only(DeviceStatus, name="cam-1", online=True, models=models, captures=())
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


def test_a_column_keeps_one_unit_and_one_number_of_decimals():
    def shown(column, values):
        return list(map(column(values), values))

    assert shown(size_column, [2_540_000, 636_000, None]) == ["2.54 MB", "0.64 MB", ""]
    assert shown(size_column, [90_000_000, 40]) == ["90.000 MB", "<0.001 MB"]
    assert shown(size_column, [900, 40]) == ["900 B", "40 B"]
    assert shown(latency_column, [0.21, 12.5, None]) == ["0.210 ms", "12.500 ms", ""]
    assert shown(latency_column, [250.4, 1800.2]) == ["250 ms", "1800 ms"]


def test_points_and_decibels_never_share_a_column(capsys):
    points = Accuracy("passed", "accuracy_drop", 0.05, (-0.13, 0.23), 1, 1872, 31)
    decibels = Accuracy("inaccurate", "snr", 12.34, None, 20, 1872, 12.34)
    assert AccuracyColumns([points, None]).headers == ["accuracy lost>"]
    both = AccuracyColumns([decibels, points])
    assert both.headers == ["accuracy lost>", "signal to noise>"]
    assert (both.cells(points), both.cells(decibels)) == (["0.05 points", ""], ["", "12.3 dB"])
    render_legend(PlainConsole(), {"a": points, "b": decibels, "c": None})
    assert capsys.readouterr().out.splitlines()[:3] == [
        "Accuracy lost by a is the drop in accuracy against your original model, "
        "on 1,872 held-out samples.",
        "The limit is 1 point. The 95% interval is -0.13 to 0.23 for a.",
        "Accuracy lost by b is judged by signal to noise against your original model, "
        "on 1,872 held-out samples.",
    ]


def test_a_candidate_that_lost_a_tie_is_not_called_slower():
    winner = Candidate(variant="a", verdict="selected", p50_ms=1)
    lags = [
        describe_lag(Candidate(variant="b", verdict="slower", p50_ms=time), winner)
        for time in (0.98, 1.04, 1.07, 2.31)
    ]
    assert lags == [None, None, "1.07x slower", "2.3x slower"]
