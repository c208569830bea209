import numpy as np
import pytest
from PIL import Image

from host_tools.evaluation.criteria import choose_criteria
from host_tools.samples import loading as samples_module
from host_tools.samples.images.preprocessing import find_preparation
from host_tools.samples.loading import load_samples
from sdk.errors import InputError
from sdk.interface import Interface, TensorSpec
from sdk.processing.images import prepare_image
from tests.host_tools.builder.models import normal

IMAGE = TensorSpec("x", "float32", ("N", 3, 8, 6))
CLEAN = normal(5, 3, 8, 6)
PLAIN = {"fit": "stretch", "scale": 1}


@pytest.fixture
def load(tmp_path_factory):
    def load(source, *inputs, names=(), **options):
        inputs = inputs or (IMAGE,)
        interface = Interface(inputs, (), None, names)
        return load_samples(
            {"samples": source, **options}, interface, tmp_path_factory.mktemp("scratch")
        )

    return load


def joined(samples):
    return np.concatenate([feed["x"] for feed in samples.feeds])


@pytest.mark.parametrize(
    "array",
    [CLEAN.astype(">f8"), CLEAN[:, None], CLEAN.transpose(0, 2, 3, 1), np.asfortranarray(CLEAN)],
)
def test_arrays_as_people_save_them_give_the_same_feeds(load, tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "b.npz", array)
    np.savez_compressed(tmp_path / "c.npz", x=array)
    (tmp_path / "rows").mkdir()
    for index, row in enumerate(array):
        np.save(tmp_path / "rows" / f"{index}.npy", row)
    for source in (*tmp_path.iterdir(), {"x": array}):
        found = joined(load(source))
        assert found.dtype == np.float32 and (found == CLEAN).all()


def test_a_large_archive_is_read_from_disk(load, tmp_path, monkeypatch):
    monkeypatch.setattr("host_tools.samples.arrays._MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(samples_module, "MAX_SAMPLES", 3)
    np.savez_compressed(tmp_path / "a.npz", x=CLEAN, labels=np.arange(5))
    samples = load(tmp_path / "a.npz")
    assert (joined(samples) == CLEAN[::2]).all() and samples.labels == [0, 2, 4]
    assert "3 of the 5" in samples.notes[0]


def test_lone_samples_scalars_and_fixed_batches(load):
    assert (joined(load({"x": CLEAN[0]})) == CLEAN[:1]).all()
    pairs, rate = TensorSpec("x", "float32", (2, 3, 8, 6)), TensorSpec("sr", "int32", ())
    samples = load({"x": CLEAN, "sr": 8000, "labels": np.arange(5)}, pairs, rate)
    assert (joined(samples) == CLEAN[:4]).all() and samples.feeds[1]["sr"].shape == ()
    assert np.array_equal(samples.labels, [[0, 1], [2, 3]]) and "last 1" in samples.notes[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"xs": CLEAN}, "Did you mean 'x'"),
        ({"images": CLEAN, "labels": np.arange(5)}, "rename 'images'"),
        ({"x": CLEAN, "y": np.arange(5)}, "name it 'labels'"),
        ({"labels": np.arange(5)}, "no array for the input 'x'"),
        ({"x": CLEAN[..., :5]}, r"shape \(3, 8, 5\).*\(N, 3, 8, 6\)"),
        ({"x": CLEAN.astype(np.uint8)}, "--preprocess"),
        ({"x": CLEAN.astype(np.int64)}, "int64 values"),
        ({"x": CLEAN * np.nan}, "NaN"),
        ({"x": CLEAN[:0]}, "no samples"),
        ({"x": CLEAN, "labels": np.arange(4)}, "do not pair up"),
        ({"x": np.array([{}, {}])}, "never unpickled"),
    ],
)
def test_wrong_arrays_are_named(load, tmp_path, arrays, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "s.npz")


def test_wrong_files_are_named(load, tmp_path):
    np.savez(path := tmp_path / "s.npz", x=CLEAN)
    for content, message in [
        (path.read_bytes()[:-40], "damaged"),
        (b"", "empty"),
        (b"1,2", "not an"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            load(path)
    with pytest.raises(InputError, match="Cannot read"):
        load(tmp_path / "absent.npz")


def test_pictures_of_every_kind_give_the_same_pixels(load, tmp_path):
    grey = np.repeat([[0], [255]], 4, axis=0).repeat(6, axis=1).astype(np.uint8) // 5 * 4
    picture = Image.fromarray(grey)
    for mode in ("L", "LA", "RGB", "RGBA", "P"):
        picture.convert(mode).save(tmp_path / f"{mode}.PNG")
    picture.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    for litter in (".DS_Store", "Thumbs.db", "._L.PNG", "notes.txt"):
        (tmp_path / litter).write_text("?")
    samples = load(tmp_path, **PLAIN)
    assert joined(samples).shape == (8, 3, 8, 6) and (joined(samples) == grey).all()
    assert samples.notes == ("1 of the files are not samples: .txt",)
    with pytest.raises(InputError, match="never guessed"):
        load(tmp_path)
    (tmp_path / "broken.jpg").write_text("?")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        load(tmp_path, **PLAIN)


@pytest.mark.parametrize(
    ("folders", "names", "labels"),
    [
        (["cat", "dog"], (), [0, 1]),
        (["Cat", "t_shirt"], ("T-shirt", "dog", "cat"), [2, 0]),
        (["10", "2"], (), [10, 2]),
        (["day", "night"], ("cat", "dog"), None),
        (["val/cat", "val/dog"], (), [0, 1]),
        (["cafe\u0301", "tea"], ("tea", "caf\xe9"), [1, 0]),
        (["crane", "tea"], ("crane", "tea", "crane"), None),
    ],
)
def test_sub_folders_give_labels(load, tmp_path, folders, names, labels):
    for size, folder in enumerate(folders, 5):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (size, 40)).save(tmp_path / folder / "a.jpg")
    (tmp_path / folders[0] / "loop").symlink_to(tmp_path)
    assert load(tmp_path, names=names, **PLAIN).labels == labels


def test_an_empty_class_keeps_its_number_and_thumbnails_are_no_samples(load, tmp_path):
    (tmp_path / "b").mkdir()
    for folder in ("a", "a/@eaDir", "c"):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (6, 8)).save(tmp_path / folder / "a.jpg")
    assert load(tmp_path, **PLAIN).labels == [0, 2]


def test_a_mapped_array_of_the_callers_may_be_any_view(load, tmp_path):
    np.save(tmp_path / "a.npy", CLEAN)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for part in (slice(None), slice(2, None), slice(None, None, 2)):
        assert (joined(load({"x": mapped[part]})) == CLEAN[part]).all()


def test_calibration_never_judges_and_spans_a_sorted_set(load):
    calibrating, judging = load({"x": normal(100, 3, 8, 6)}).split(calibrate=True)
    assert sorted(calibrating + judging) == list(range(100))
    assert {index // 25 for index in calibrating} == {0, 1, 2, 3}


def test_an_error_spells_the_name_of_the_file_as_it_is(load, tmp_path):
    np.save(tmp_path / "The cats.npy", normal(5, 7))
    with pytest.raises(InputError, match=r"A sample in '.*The cats\.npy' has shape"):
        load(tmp_path / "The cats.npy")


def test_imagenet_is_a_centre_crop_and_yolo_a_letterbox():
    def prepared(pixels, **options):
        spec = TensorSpec("x", "float32", (1, 28, 28, 3))
        return prepare_image(pixels, find_preparation(options, (spec,)))[0]

    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    wanted = (pixels[2:30, 18:46] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(prepared(pixels, preprocess="imagenet"), wanted, atol=1e-5)
    swapped = prepared(pixels, preprocess="imagenet", channels="bgr")
    np.testing.assert_allclose(swapped, wanted[..., ::-1], atol=1e-5)
    boxed = prepared(np.full((10, 20), 255, np.uint8), preprocess="yolo")
    np.testing.assert_allclose(boxed[:, 0, 0] * 255, [114] * 7 + [255] * 14 + [114] * 7, atol=1e-3)
    with pytest.raises(InputError, match="uint8"):
        prepared(pixels / 255, preprocess="yolo")


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        ("float32", (1, 3, "H", "W"), "--image-height 224"),
        ("float32", (1, 1, 8, 8), "is grey"),
        ("float32", (1, 8), "four axes"),
        ("uint8", (1, 8, 8, 3), "--scale 1"),
    ],
)
def test_a_preparation_must_suit_the_input(dtype, shape, message):
    with pytest.raises(InputError, match=message):
        find_preparation({"preprocess": "imagenet"}, (TensorSpec("x", dtype, shape),))


@pytest.fixture
def criteria(load):
    def criteria(outputs, labels=None, names=(), **options):
        arrays = {"x": normal(len(outputs), 3, 8, 6)} | (
            {} if labels is None else {"labels": labels}
        )
        expected = [{"y": row[None].astype("f")} for row in outputs]
        return choose_criteria(options, load(arrays), expected, names)

    return criteria


CLASSES = np.arange(30) % 3
ONE_HOT = np.eye(3)[CLASSES]


@pytest.mark.parametrize(
    "labels", [CLASSES, CLASSES[:, None], CLASSES * 1.0, ONE_HOT, np.array(list("abc"))[CLASSES]]
)
def test_labels_as_people_have_them(criteria, labels):
    found, _ = criteria(ONE_HOT, labels, names=tuple("abc"))
    assert found.scores == "y" and (np.concatenate(found.labels) == CLASSES).all()


def test_labels_that_cannot_be_right_never_decide(criteria):
    with pytest.raises(InputError, match="not one of the classes 0 to 2"):
        criteria(ONE_HOT, CLASSES + 1)
    found, notes = criteria(ONE_HOT, (CLASSES + 1) % 3)
    assert found.labels is None and "chance" in notes[0]


def test_an_output_is_class_scores_only_for_a_reason(criteria):
    flat = normal(30, 10) / 10
    assert criteria(flat)[0].scores is None
    assert criteria(flat, task="classify")[0].scores == "y"
    assert criteria(ONE_HOT)[0].snr_limit("y") == 10
    # Coordinates look confident after a softmax, and must not escape the full limit for that.
    assert criteria(normal(30, 4) * 10)[0].snr_limit("y") == 20
    assert criteria(normal(30, 4) * 300)[0].scores is None
    with pytest.raises(InputError, match="no effect"):
        criteria(flat, max_drop=2)
    with pytest.raises(InputError, match="one row of scores"):
        criteria(normal(30, 4, 4), task="classify")


@pytest.mark.parametrize("outputs", [ONE_HOT, 8 * ONE_HOT, ONE_HOT / 10 - 3, normal(30, 3) + 100])
def test_labels_and_class_names_only_add_measures(criteria, outputs):
    plain, _ = criteria(outputs)
    for more in ({"labels": outputs.argmax(axis=1)}, {"names": tuple("abc")}):
        told, _ = criteria(outputs, **more)
        assert told.scores == "y" and told.snr_limit("y") == plain.snr_limit("y")
        assert told.regressions(["y"]) == plain.regressions(["y"])
        assert set(told.decisions) >= set(plain.decisions)
