import contextlib

import numpy as np
import pytest

from sdk.accuracy.replay.golden import judge_golden, read_tensors, write_tensors
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import Accuracy, Variant
from sdk.errors import BundleError

SAMPLE = {
    "a/b:0": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    "scalar": np.array(7, np.int64),
    "flags": np.array([True, False]),
    "empty": np.zeros((0, 4), np.float32),
    "words": np.array([["naïve", ""]], dtype=object),
}


def variant(precision, host_db, measure="expected_drop", limit=1):
    accuracy = Accuracy("passed", measure, host_db, None, limit, 1, host_db)
    return Variant("v", precision, Blob.of_bytes(b""), accuracy, host_db)


def test_tensors_come_back_as_they_were(tmp_path):
    write_tensors(tmp_path / "t", [SAMPLE, SAMPLE])
    _, second = read_tensors(tmp_path / "t")
    assert list(second) == list(SAMPLE)
    for name, values in second.items():
        assert (values.dtype, values.shape) == (SAMPLE[name].dtype, SAMPLE[name].shape)
        assert (values == SAMPLE[name]).all()
        assert values.flags.c_contiguous and values.flags.writeable


def test_damage_is_never_more_than_a_bundle_error(tmp_path):
    path = tmp_path / "t"
    write_tensors(path, [SAMPLE])
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index])
        with pytest.raises(BundleError):
            read_tensors(path)
        path.write_bytes(whole[:index] + b"9" + whole[index + 1 :])
        with contextlib.suppress(BundleError):
            read_tensors(path)


def test_objects_and_endless_files_are_refused(tmp_path):
    path = tmp_path / "t"
    write_tensors(path, [{"x": np.zeros(1, np.uint64)}])
    path.write_bytes(path.read_bytes().replace(b"uint64", b"object"))
    with pytest.raises(BundleError, match="not a tensor type"):
        read_tensors(path)
    write_tensors(path, [{}] * 1000)
    with pytest.raises(BundleError, match="golden samples"):
        read_tensors(path)


@pytest.mark.parametrize(
    ("precision", "host_db", "device_db", "passes"),
    [
        ("fp32", 150, 45, True),
        ("fp32", 150, 35, False),
        ("fp16", 60, 35, True),
        ("int8", 35, 22, True),
        ("int8", 35, 18, False),
        ("int8", 18, 14, True),
        ("int8", 18, 10, False),
    ],
)
def test_a_device_gets_the_margin_or_the_floor(precision, host_db, device_db, passes):
    values, noise = np.random.default_rng(0).normal(size=(2, 1, 5000))
    actual = values + noise * 10 ** (-device_db / 20)
    verdict = judge_golden([{"y": values}], [{"y": actual}], variant(precision, host_db))
    assert verdict.snr_db == pytest.approx(device_db, abs=0.5)
    assert (verdict.reason is None) == passes


@pytest.mark.parametrize(
    ("host_db", "device_db", "passes"),
    [(39, 22, False), (39, 31, True), (31, 29, True), (31, 27, False)],
)
def test_the_users_limit_holds_on_the_device_but_for_rounding(host_db, device_db, passes):
    values, noise = np.random.default_rng(0).normal(size=(2, 1, 5000))
    actual = values + noise * 10 ** (-device_db / 20)
    verdict = judge_golden([{"y": values}], [{"y": actual}], variant("int8", host_db, "snr", 30))
    assert (verdict.reason is None) == passes


@pytest.mark.parametrize("actual", [[], [{"y": np.array([1, np.nan])}], [{"y": np.full(2, 1e300)}]])
def test_no_answer_fails_with_a_finite_figure(actual):
    verdict = judge_golden([{"y": np.array([1.0, 2.0])}], actual, variant("int8", 20))
    assert verdict.reason and np.isfinite(verdict.snr_db)
