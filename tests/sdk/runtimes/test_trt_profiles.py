import pytest

from sdk.errors import InputError
from sdk.runtimes.tensorrt.profiles import describe, plan_profiles


@pytest.mark.parametrize(
    ("declared", "examples", "profiles"),
    [
        ((1, 3), [(1, 3)], [""]),
        ((-1, 3), [], ["x (1 to 8, 3)", "x (1, 3)"]),
        ((-1, 3), [(32, 3)], ["x (1 to 32, 3)", "x (32, 3)"]),
        ((1, -1), [(1, 16)], ["x (1, 1 to 256)", "x (1, 16)"]),
        ((1, -1), [(1, 9), (1, 400)], ["x (1, 1 to 512)", "x (1, 9 to 400)"]),
        (
            (-1, 3, -1, -1),
            [(1, 3, 640, 640)],
            [
                "x (1 to 3, 3, 320 to 1280, 320 to 1280)",
                "x (1 to 8, 3, 640, 640)",
                "x (1, 3, 640, 640)",
            ],
        ),
    ],
)
def test_profiles_go_from_roomy_to_exact(declared, examples, profiles):
    assert [describe(p) for p in plan_profiles({"x": declared}, {"x": examples})] == profiles


def test_inputs_share_their_room_for_a_batch():
    profile = plan_profiles({"image": (-1, 3, 1024, 1024), "size": (-1, 2)}, {})[0]
    assert profile["image"].most[0] == profile["size"].most[0] == 5


def test_the_engine_is_tuned_for_the_commonest_shape():
    assert plan_profiles({"x": (1, -1)}, {"x": [(1, 5), (1, 9), (1, 9)]})[0]["x"].usual == (1, 9)


def test_an_example_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match=r"takes \(\?, 3\), not \(1, 4\)"):
        plan_profiles({"x": (-1, 3)}, {"x": [(1, 4)]})
