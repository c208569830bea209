import pytest

from host_tools.base.values import (
    parse_amount,
    parse_counts,
    parse_floats,
    parse_pairs,
    parse_shapes,
)
from sdk.base.input_shapes import shapes_by_input
from sdk.base.text import parse_size
from sdk.errors import InputError


@pytest.mark.parametrize(
    "sizes", ["1x3x224", "1,3,224", "[1, 3, 224]", "(1, 3, 224)", " 1 3 224", "1\xd73\xd7224"]
)
@pytest.mark.parametrize("name", ["image", "input:0", "/a/b", "k=v"])
def test_shapes(name, sizes):
    assert parse_shapes([f"{name}={sizes}"]) == {name: (1, 3, 224)}
    assert shapes_by_input(parse_shapes([sizes]), [name]) == {name: (1, 3, 224)}


@pytest.mark.parametrize(
    "texts", [["=1x3"], ["1", "2"], [""], ["x="], ["x=0"], ["x=-1"], ["x=1xN"], ["x=1", "x=2"]]
)
def test_bad_shapes(texts):
    with pytest.raises(InputError, match="--shape"):
        parse_shapes(texts)


@pytest.mark.parametrize(
    ("texts", "inputs", "said"),
    [
        (["1x3"], ["ids", "mask"], "has 2: ids, mask. Write it like: --shape INPUT=1x3"),
        (["1x3", "ids=1x4"], ["ids"], "once"),
        (["idz=1x3"], ["ids"], "Did you mean 'ids'"),
    ],
)
def test_a_shape_is_never_given_to_an_input_by_guessing(texts, inputs, said):
    with pytest.raises(InputError, match=said):
        shapes_by_input(parse_shapes(texts), inputs)


def test_counts():
    assert parse_counts(["1,2", "[3, 4]", "5 6", "7"], "--batch") == [1, 2, 3, 4, 5, 6, 7]
    for text in ("", "1,,2", "-1", "1.5"):
        with pytest.raises(InputError, match="--batch"):
            parse_counts([text], "--batch")


def test_pairs():
    assert parse_pairs(["a=b=c", "d="], "--tag") == {"a": "b=c", "d": ""}
    assert parse_pairs(["a=b=c"], "--rename", at_last=True) == {"a=b": "c"}
    for texts in (["a"], ["=b"], ["a=1", "a=2"]):
        with pytest.raises(InputError, match="--tag"):
            parse_pairs(texts, "--tag")


def test_sizes():
    sizes = {"500MB": 500_000_000, "0.5GiB": 2**29, "64 kb": 64_000, "2G": 2 * 10**9, "17": 17}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "0", "-1MB", "MB", "5 apples", "1e999"):
        with pytest.raises(InputError, match="500MB"):
            parse_size(text)


def test_amounts():
    assert [parse_amount(text, "--min-snr", "dB") for text in ("30", "30dB", "30 db")] == [30] * 3
    with pytest.raises(InputError, match="--max-drop"):
        parse_amount("0,5", "--max-drop", "%")


def test_floats():
    assert parse_floats("[0.5, 1,-2]", "--mean") == (0.5, 1, -2)
    for text in ("", "1,,2", "nan", "red"):
        with pytest.raises(InputError, match="--mean"):
            parse_floats(text, "--mean")
