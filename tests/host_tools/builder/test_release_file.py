"""An edge.toml gives the same release however it was typed or saved, or says what is wrong."""

import pytest
import typer

from host_tools.builder.release.release_file import is_release_path, read_release_file
from host_tools.builder.release.written_options import OPTION_KEYS
from host_tools.cli.commands.deploy import app
from sdk.errors import InputError

HEAD = 'name = "ocr"\nfiles = ["dict.txt"]\n\n[models.Rec]\nmodel = "models/rec.onnx"\n'


@pytest.fixture
def folder(tmp_path):
    for name in ("dict.txt", "models/rec.onnx", "pages/a.png", "scores.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def read(folder, text, encoding="utf-8"):
    (folder / "edge.toml").write_bytes(text.encode(encoding))
    release = read_release_file(folder)
    release.check_options("local")
    return release


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEAD, "utf-8"),
        (HEAD.replace("\n", "\r\n"), "utf-8-sig"),
        (HEAD, "utf-16"),
        (HEAD.replace('"models/rec.onnx"', r"'models\rec.onnx'"), "utf-8"),
        ('Name = "ocr"\nfiles = "dict.txt"\nmodels.Rec = "models/rec.onnx"', "utf-8"),
    ],
)
def test_paths_start_at_the_file_however_it_was_saved(folder, text, encoding):
    release = read(folder, text, encoding)
    assert is_release_path(folder)
    assert not is_release_path(folder / "pages")
    assert release == read_release_file(folder / "edge.toml")
    assert (release.name, release.files) == ("ocr", (folder / "dict.txt",))
    assert {name: each.model for name, each in release.members.items()} == {
        "Rec": folder / "models/rec.onnx"
    }


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ('shape = "X=1,3,48,320"', {"shapes": {"X": (1, 3, 48, 320)}}),
        ("shape = [1, 3]", {"shapes": {"": (1, 3)}}),
        ('shape = ["a=1x3", "b=2"]', {"shapes": {"a": (1, 3), "b": (2,)}}),
        ('shapes = { input.1 = [1, 3], B = "2x2" }', {"shapes": {"input.1": (1, 3), "B": (2, 2)}}),
        (
            'fit = "Stretch"\nscale = "1/4"\nmean = "1,2,3"\nstd = [1, 2, 0.5]',
            {"fit": "stretch", "scale": 0.25, "mean": (1, 2, 3), "std": [1, 2, 0.5]},
        ),
        ('variant = "ONNX-fp32, onnx-fp16"', {"variants": ["onnx-fp32", "onnx-fp16"]}),
        ('min-snr = "25 dB"\nno-cache = true', {"min_snr": 25, "cache": False}),
        ('meta = { Site = "North", run = 7 }', {"meta": {"Site": "North", "run": "7"}}),
        ('meta = ["Site=North"]', {"meta": {"Site": "North"}}),
        ('state = "stateN=state"', {"state": {"stateN": "state"}}),
        ('state = "none"\nset = "sr = 16000"', {"state": "none", "set": {"sr": "16000"}}),
        ("set = { sr = 16000 }", {"set": {"sr": 16000}}),
        ('layout = "yolov8,output=Boxes"', {"layout": "yolov8,output=Boxes"}),
        ('class_names = ["Cat", "Dog"]', {"class_names": ["Cat", "Dog"]}),
    ],
)
def test_the_flags_spellings_and_pythons_are_both_taken(folder, lines, options):
    assert read(folder, HEAD + lines).members["Rec"].options == options


def test_options_that_name_files_start_at_the_file_too(folder):
    lines = 'samples = "pages/"\nclass-names = "dict.txt"\nmetric = "scores:CER"\nmax-drop = "2%"'
    assert read(folder, HEAD + lines).members["Rec"].options == {
        "samples": folder / "pages",
        "class_names": folder / "dict.txt",
        "metric": f"{folder / 'scores.py'}:CER",
        "max_drop": 2,
    }


def test_each_flag_of_a_models_build_is_a_key():
    build = typer.main.get_command(app).commands["build"]
    flags = {flag for each in build.params for flag in each.opts if flag.startswith("--")}
    of_the_release = {"--output", "--target", "--json", "--name", "--file"}
    assert {flag[2:].replace("-", "_") for flag in flags - of_the_release} <= OPTION_KEYS.keys()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEAD + "fit = stretch", "line 6, column 7.*\n  fit = stretch"),
        (HEAD.replace("models/rec", r"models\det"), "line 5.*Write paths with /"),
        (HEAD.replace("models/rec", r"models\rec"), r"Rec\]: `model` .* Write the path with /"),
        (HEAD.replace("rec.onnx", "rek.onnx"), r"Rec\]: `model` .* Did you mean 'rec.onnx'"),
        (HEAD.replace("dict.txt", "pages"), "files: .* is not a file"),
        (HEAD + 'sampels = "pages"', r"Rec\]: There is no key 'sampels'. Did you mean 'samples'"),
        (HEAD + "max-drop = 2", r"Rec\]: `max-drop` has no effect .* Add `samples`"),
        (HEAD + 'tflite = "no"', "`tflite` cannot be 'no'. Give true or false"),
        (HEAD + "min_snr = true", "`min_snr` cannot be True. Give a number"),
        (HEAD + "meta = { v = 1.10 }", "`meta.v` cannot be 1.1. Give text in quotes"),
        (HEAD + 'shape = "1x0"', "`shape` takes sizes of 1 or more"),
        (HEAD + 'shape = "1"\nshapes = "1"', "given twice"),
        (HEAD + 'files = ["dict.txt"]', "`files` belongs to the release"),
        (HEAD + "max-latency = 5", "give --max-latency to `edge deploy`"),
        ('target = "rpi"\n' + HEAD, "give --target to `edge deploy`"),
        ('samples = "pages"\n' + HEAD, r"Move it below its \[models.NAME\]"),
        (HEAD.replace("[models.", "[model."), "The tables are called `models`"),
        (HEAD.replace("[models.Rec]", "[[models]]"), "must name at least one model"),
        (HEAD.replace("[models.Rec]", "[models]"), "lacks the model's name"),
        (HEAD.replace("[models.Rec]", "[rec]"), r"Call it \[models.rec\]"),
        (HEAD.replace("model =", "path ="), "Did you mean 'model'"),
        (HEAD.replace('name = "ocr"', ""), "`name` must give the name"),
        (HEAD + '[models.rec]\nmodel = "dict.txt"', "only in case"),
        ("format = 2\n" + HEAD, "Upgrade edgeship"),
    ],
)
def test_a_mistake_names_its_line_or_key(folder, text, said):
    with pytest.raises(InputError, match=said) as caught:
        read(folder, text)
    assert str(caught.value).startswith(str(folder / "edge.toml"))
