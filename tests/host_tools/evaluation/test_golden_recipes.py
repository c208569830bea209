"""Generated inputs are like the samples, and give none of them away."""

import msgspec
import numpy as np
import pytest

from host_tools.evaluation.golden.recipes import recipes
from sdk.accuracy.replay.generated import Generated
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Interface
from tests.host_tools.builder.models import normal

RANDOM = np.random.RandomState(0)


@pytest.fixture
def generate(tmp_path):
    def generate(**inputs):
        """The generated values of each input, as a list. Each argument has one array a sample."""
        rows = zip(*inputs.values(), strict=True)
        feeds = TensorFile.write(tmp_path / "t", (dict(zip(inputs, x, strict=True)) for x in rows))
        recipe = next(recipes(feeds, Interface((), ())))
        generate.recipe = msgspec.json.encode(recipe).decode()
        made = list(Generated(recipe))
        assert len(made) >= 32
        return [[feed[name] for feed in made] for name in inputs]

    return generate


def correlation(values, lag):
    values = (values - values.mean()) / values.std()
    return (values[..., lag:] * values[..., :-lag]).mean()


@pytest.mark.parametrize("channels_last", [False, True])
def test_pictures_keep_each_channels_mean_deviation_range_and_spectrum(generate, channels_last):
    waves = (
        np.fft.fft2(normal(60, 1, 1, 48, 48))
        / (0.05 + np.hypot(*np.meshgrid(*[np.fft.fftfreq(48)] * 2))) ** 2
    )
    grey = np.fft.ifft2(waves).real
    samples = grey / grey.std() * np.reshape([1, 5, 20], (3, 1, 1)) + np.reshape(
        [0, -9, 90], (3, 1, 1)
    )
    [made] = generate(x=np.moveaxis(samples, 2, -1) if channels_last else samples)
    made = np.moveaxis(made, -1, 2) if channels_last else np.array(made)
    for channel in range(3):
        real, ours = samples[:, 0, channel], made[:, 0, channel]
        assert (ours.mean(), ours.std()) == pytest.approx(
            (real.mean(), real.std()), abs=real.std() / 6
        )
        assert real.min() <= ours.min() and ours.max() <= real.max()
        for lag in (1, 4, 16):
            assert correlation(ours, lag) == pytest.approx(correlation(real, lag), abs=0.15)
    assert np.corrcoef(made[:, 0, 0].ravel(), made[:, 0, 2].ravel())[0, 1] > 0.95


@pytest.mark.parametrize("shape", [(1, 1, 24, 24), (1, 24, 24, 1), (1, 24, 24), (1, 576), (576,)])
@pytest.mark.parametrize("count", [1, 50])
def test_a_fixed_cameras_scene_is_not_in_them(generate, shape, count):
    scene = RANDOM.uniform(size=(24, 24)) + np.arange(24) % 2
    [made] = generate(x=(scene + normal(count, 24, 24) / 100).reshape(count, *shape))
    assert abs(np.corrcoef(np.mean(made, axis=0).ravel(), scene.ravel())[0, 1]) < 0.2
    assert len(generate.recipe) < 600


@pytest.mark.parametrize("width", [3, 300])
def test_a_tables_columns_keep_their_ranges_and_no_rows_value(generate, width):
    rows = (normal(200, 1, width) + 5) * np.resize([0.01, 3, 9000], width).astype(np.float32)
    [made] = generate(x=rows)
    assert (rows.min(axis=0) < made).all() and (made < rows.max(axis=0)).all()
    assert np.std(made, axis=0) == pytest.approx(rows.std(axis=0), rel=0.5)


@pytest.mark.parametrize("row", [[37.2], [37.2, 37.3], [61, 181.5, 52300, 0.37], [4711], [7, 4711]])
@pytest.mark.parametrize("copies", [1, 40])
def test_a_lone_row_is_not_in_them(generate, row, copies):
    [made] = generate(x=[np.array([row])] * copies)
    for guess in (np.mean(made, axis=0), np.min(made, axis=0), np.max(made, axis=0)):
        assert (np.abs(guess - row) > 0.05 * np.abs(row)).all()


def test_tokens_and_text_are_new_and_masks_are_masks(generate):
    ids = RANDOM.randint(1000, 30000, (40, 1, 16))
    ids[..., :6] = prompt = [101, 7592, 2088, 2003, 1037, 3231]
    mask = (np.arange(16) < RANDOM.randint(8, 17, (40, 1, 1))).astype(np.int64)
    text = [np.array([f"patient {number}"], object) for number in range(40)]
    positions = [np.arange(16)[None]] * 40
    made = generate(ids=ids, mask=mask, types=0 * ids, positions=positions, text=text)
    assert 101 <= np.min(made[0]) < np.max(made[0]) < 30000 and not np.isin(made[0], prompt).any()
    assert np.array(made[1])[..., 0].all() and (np.diff(made[1]) <= 0).all() and not np.all(made[1])
    assert not np.any(made[2]) and (made[3] == positions[0]).all()
    assert "patient" not in generate.recipe + str(made[4])


def test_sizes_span_the_samples_and_lengths_and_indices_fit_them(generate):
    lengths = [30, 9, 200, *range(20, 60)]
    x, length, index, rate = generate(
        x=[normal(1, each, seed=each) for each in lengths],
        length=[np.array([each]) for each in lengths],
        index=[RANDOM.randint(0, each, (1, 5)) for each in lengths],
        sr=[np.array(16000)] * len(lengths),
    )
    sizes = [each.shape[1] for each in x]
    assert sizes[:2] == [9, 200] and np.median(sizes) == pytest.approx(39, abs=2)
    assert np.ravel(length).tolist() == sizes and set(np.ravel(rate)) == {16000}
    assert all(0 <= a.min() <= a.max() < size for a, size in zip(index, sizes, strict=True))


@pytest.mark.parametrize(
    "sample",
    [
        np.zeros((0, 4), np.float32),
        np.array([[np.nan, np.inf, -np.inf]], np.float32),
        np.array([[0, np.finfo(np.float32).min] * 8], np.float32),
        np.array([[0, np.finfo(np.float64).min] * 8]),
        np.array([[0, np.iinfo(np.int64).max] * 8]),
        np.array([[1e-40, 3e-41] * 8], np.float32),
        np.array([[-60000, 60000] * 8], np.float16),
        np.array(True),
        np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3),
    ],
)
@pytest.mark.filterwarnings("error")
def test_odd_samples_give_finite_values_of_their_type(generate, sample):
    [made] = generate(x=[sample])
    assert {(each.dtype, each.shape) for each in made} == {(sample.dtype, sample.shape)}
    assert np.isfinite(made).all()
