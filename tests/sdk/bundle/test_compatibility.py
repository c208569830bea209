import pytest
from msgspec.structs import replace

from sdk.bundle.compatibility import breaking_changes
from sdk.interface import Interface, Preparation, TensorSpec

PREPARATION = Preparation("x", 8, 8, "nchw", "rgb", "crop", 1.0, (0.0,), (1.0,))


def tensors(*shapes, dtype="float32", names="xyz"):
    return tuple(TensorSpec(name, dtype, shape) for name, shape in zip(names, shapes))


OLD = Interface(tensors((1, 3)), tensors((1, 2), names="y"), PREPARATION, ("cat", "dog"))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"inputs": tensors((1, 4))}, "became x: float32 (1, 4)"),
        ({"inputs": tensors((1, 3), dtype="uint8")}, "became x: uint8"),
        ({"inputs": tensors((1, 3), (1,))}, "input y: float32 (1) is new"),
        ({"outputs": tensors((1, 2), names="z")}, "output y: float32 (1, 2) is gone"),
        ({"outputs": tensors((1, "K"), names="y")}, "became y: float32 (1, K)"),
        ({"outputs": tensors((1, 2), (1,), names="yz")}, "a dict comes instead"),
        ({"preparation": replace(PREPARATION, channels="bgr")}, "bgr"),
        ({"class_names": ("dog", "cat")}, "class 0 'cat' became 'dog'"),
        ({"class_names": ()}, "2 class names became 0"),
    ],
)
def test_a_change_that_breaks_apps_is_named(change, said):
    [found] = breaking_changes(OLD, replace(OLD, **change))
    assert said in found


def test_freeing_the_batch_breaks_nothing_but_fixing_it_does():
    free = replace(OLD, inputs=tensors(("N", 3)), outputs=tensors(("N", 2), names="y"))
    assert breaking_changes(OLD, free) == []
    assert len(breaking_changes(free, OLD)) == 1


def test_adding_a_preparation_or_class_names_breaks_nothing():
    assert breaking_changes(replace(OLD, preparation=None, class_names=()), OLD) == []
