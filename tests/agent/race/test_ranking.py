import pytest
from msgspec.structs import replace

from agent.race.ranking import Timed, accelerator_unused, contenders, ranked, undecided
from sdk.bench.candidates import CandidateSpec, list_candidates, thread_counts
from sdk.bundle.manifest import Recheck, decode_manifest
from sdk.hardware.capability import Capability
from sdk.runtimes.backends import ARM_FP16_VARIANTS, BACKENDS, find_backend
from tests.bundles import make_version, scaler


@pytest.fixture
def manifest(tmp_path):
    variants = {"onnx-fp32": scaler(2), "onnx-int8": scaler(2, padding=b"8")}
    return decode_manifest(make_version(tmp_path, 2, variants=variants))


@pytest.fixture
def timed(manifest):
    def make(name, *rounds, threads=2):
        variant = manifest.variant(name)
        exact = replace(variant.accuracy, snr_db=120 if name == "onnx-fp32" else 30)
        spec = CandidateSpec(replace(variant, accuracy=exact), BACKENDS[0], threads)
        return Timed(spec, exact.snr_db, 1.0, list(rounds), list(rounds), list(rounds))

    return make


def capabilities(**changes):
    found = [
        Capability(each.runtime, each.provider, each is BACKENDS[0], reason="not installed")
        for each in BACKENDS
    ]
    return [replace(each, **changes.get(each.provider, {})) for each in found]


def test_the_fastest_wins_and_the_others_say_by_how_much(timed):
    winner, loser = ranked([timed("onnx-fp32", 10.7, 10.7), timed("onnx-int8", 3.7, 3.7)])
    assert (winner.variant, winner.verdict, winner.p50_ms) == ("onnx-int8", "selected", 3.7)
    assert (loser.verdict, loser.reason) == ("slower", "2.9x slower than onnx-int8")


def test_a_tie_goes_to_the_more_accurate_and_then_to_fewer_threads(timed):
    field = [timed("onnx-int8", 10), timed("onnx-fp32", 10.1), timed("onnx-fp32", 10.15, threads=1)]
    winner = ranked(field)[0]
    assert (winner.variant, winner.threads) == ("onnx-fp32", 1)


def test_noise_widens_a_tie_only_so_far(timed):
    field = [timed("onnx-int8", 5, 10, 15), timed("onnx-fp32", 6, 11, 16)]
    assert ranked(field)[0].variant == "onnx-int8"


def test_one_lucky_round_does_not_beat_four(timed):
    winner, other = ranked([timed("onnx-int8", 9), timed("onnx-fp32", *[10] * 4)])
    assert (winner.variant, winner.cpu_ms) == ("onnx-fp32", 10) and "first round" in other.reason


def test_a_tie_between_runtimes_goes_to_the_one_that_survives_a_fork(timed):
    usual = timed("onnx-fp32", 10.1)
    other = timed("onnx-fp32", 10)
    other = other._replace(spec=other.spec._replace(backend=find_backend("openvino", "cpu")))
    assert [each.runtime for each in ranked([other, usual])] == ["onnxruntime", "openvino"]


def test_lowered_precision_races_only_as_a_variant_that_the_host_checked(manifest):
    found = capabilities(cpu={"available": True})
    specs = list_candidates(manifest, found, None, 1).specs
    assert {each.variant.precision for each in specs} == {"fp32", "int8"}
    lowered = replace(manifest.variants[0], name="onnx-bf16", precision="bf16")
    [spec] = list_candidates(replace(manifest, variants=(lowered,)), found, None, 1).specs
    assert spec.backend.runtime == "openvino"


@pytest.mark.parametrize(
    ("on_host", "rechecks", "verdict"),
    [
        ("passed", (), "unproven"),
        ("passed", (Recheck("openvino", "inaccurate", "22 dB"),), "inaccurate"),
        ("passed", (Recheck("openvino", "unproven", "too few"),), "unproven"),
        ("unproven", (Recheck("openvino", "unproven", "too few"),), None),
        ("passed", (Recheck("openvino", "passed"),), None),
    ],
)
def test_int8_races_on_openvino_only_if_the_host_vouches_for_it(
    manifest, on_host, rechecks, verdict
):
    plain, int8 = manifest.variants
    int8 = replace(int8, accuracy=replace(int8.accuracy, verdict=on_host), rechecks=rechecks)
    found = capabilities(cpu={"available": True}, openvino={"available": True})
    eligible = list_candidates(replace(manifest, variants=(plain, int8)), found, None, 1)
    assert len(eligible.specs) == (4 if verdict else 6)
    assert [(each.variant, each.verdict) for each in eligible.absent] == (
        [("onnx-int8", verdict)] * 2 if verdict else []
    )


def test_float64_races_only_where_it_stays_float64(manifest):
    wide = (replace(manifest.interface.outputs[0], dtype="float64"),)
    manifest = replace(
        manifest,
        variants=manifest.variants[:1],
        interface=replace(manifest.interface, outputs=wide),
    )
    eligible = list_candidates(manifest, capabilities(cpu={"available": True}), None, 1)
    assert [each.backend.runtime for each in eligible.specs] == ["onnxruntime"]
    assert [each.reason for each in eligible.absent] == [
        "'y' is float64, which it would round to fp32"
    ]


def test_a_provider_on_the_processor_races_with_each_number_of_threads(manifest):
    specs = list_candidates(manifest, capabilities(xnnpack={"available": True}), None, 2).specs
    assert [str(each) for each in specs if each.backend.provider == "xnnpack"] == [
        "onnx-fp32 on the xnnpack provider with 2 threads",
        "onnx-fp32 on the xnnpack provider with 1 thread",
        "onnx-int8 on the xnnpack provider with 2 threads",
        "onnx-int8 on the xnnpack provider with 1 thread",
    ]


def test_timing_stops_when_more_rounds_could_change_nothing(timed):
    steady, close = timed("onnx-fp32", *[10] * 4), timed("onnx-int8", 8, 12, 9, 11.5)
    early, beaten = timed("onnx-fp32", 10, 10), timed("onnx-int8", 28, 32, 29, 31)
    assert undecided([early]) == [early]
    assert undecided([beaten, close, steady]) == [steady, close]
    assert undecided([steady, beaten]) == []
    assert contenders([timed("onnx-int8", 16), steady]) == [steady]


def test_thread_counts_stay_within_the_allowed_cores():
    assert [thread_counts(n) for n in (1, 2, 6)] == [[1], [2, 1], [6, 4, 3, 2, 1]]


def test_a_model_that_is_too_new_for_the_runtime_gives_both_versions(manifest):
    eligible = list_candidates(
        manifest, capabilities(cpu={"max_ir_version": 7, "version": "1.9"}), None, 2
    )
    assert eligible.specs == []
    assert "IR version 8, and onnxruntime 1.9 loads up to 7" in eligible.absent[0].reason


def test_an_absent_accelerator_has_a_row_only_where_it_is_expected(manifest):
    assert list_candidates(manifest, capabilities(), None, 2).absent == []
    jetson = replace(manifest, accelerators=("cuda",))
    found = capabilities(cuda={"fix": "get it"})
    absent = list_candidates(jetson, found, None, 2).absent
    assert accelerator_unused(jetson, absent, ["cuda"], found) == "cuda: not installed"
    assert absent[0].reason == "not installed. Fix: get it"


def test_only_the_required_provider_races(manifest):
    eligible = list_candidates(manifest, capabilities(cuda={"busy": True}), "cuda", 2)
    assert {spec.backend.provider for spec in eligible.specs} == {"cuda"}
    assert eligible.busy.provider == "cuda"


def test_wide_integers_race_only_where_they_stay_exact(manifest):
    manifest = replace(manifest, variants=manifest.variants[:1], wide_integers="it hashes ids")
    everywhere = {each.provider: {"available": True} for each in BACKENDS}
    eligible = list_candidates(manifest, capabilities(**everywhere), None, 1)
    assert {(each.backend.runtime, each.backend.provider) for each in eligible.specs} == {
        ("onnxruntime", provider) for provider in ("cpu", "cuda", "xnnpack")
    }
    assert {each.reason for each in eligible.absent} == {
        "it hashes ids, which it would not keep exact"
    }


def test_a_final_selection_races_in_fp16_only_where_it_stays_in_fp32(manifest):
    half = replace(manifest.variants[0], name="onnx-fp16", precision="fp16")
    manifest, found = (
        replace(manifest, variants=(half,)),
        capabilities(cpu={"available": False}, tensorrt={"available": True}),
    )
    assert len(list_candidates(manifest, found, None, 1).specs) == 2
    scores = (replace(manifest.interface.outputs[0], name="scores"),)
    selecting = replace(manifest, golden=replace(manifest.golden, judged=scores))
    [spec] = list_candidates(selecting, found, None, 1).specs
    assert spec.backend.runtime == "tensorrt"


@pytest.mark.parametrize("name", ARM_FP16_VARIANTS)
def test_fp16_races_only_on_a_core_that_has_it(manifest, name):
    half = replace(manifest, variants=(replace(manifest.variants[0], name=name, precision="fp16"),))
    eligible = list_candidates(half, capabilities(cpu={"available": True}), None, 1)
    [absent] = eligible.absent
    assert (eligible.specs, absent.verdict) == ([], "unavailable") and "asimdhp" in absent.reason
    [absent] = list_candidates(half, capabilities(), None, 1).absent
    assert absent.reason == "not installed"
    found = capabilities(cpu={"available": True, "arm_fp16": True})
    [spec] = list_candidates(half, found, None, 1).specs
    assert spec.backend.arm_fp16 == name
