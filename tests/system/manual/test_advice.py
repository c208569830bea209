"""Whatever a message tells the user to type exists."""

import ast
import re
import tomllib

import pytest

import host_tools
import sdk
from host_tools.converters.base import NotApplicableError
from host_tools.converters.int8.dynamic import DynamicInt8
from host_tools.graph.files.loading import load_model
from sdk.errors import InputError
from tests.commands import flags
from tests.host_tools.builder import models
from tests.surface import public_names
from tests.system.manual.test_manual import FLAGS, wrong_in
from tests.tools import ROOT

OUR_FLAGS = set().union(*FLAGS.values())
PUBLIC = "\n".join(public_names())
KEYWORDS = set(re.findall(r"^(?:host_tools|sdk)\.[\w.]+\((?:\d+: )?(\w+)", PUBLIC, re.MULTILINE))
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# A flag that follows one of these in its sentence is that program's.
OTHER_PROGRAMS = (
    r"\b(curl|pip|apt|apt-get|systemctl|journalctl|usermod|ssh|mosquitto|trtexec|nvpmodel)\b"
)
# Of Docker, venv, the Edge TPU compiler and onnx, each in a message that names it.
OF_OTHERS = {
    "--group-add",
    "--system-site-packages",
    "--out_dir",
    "--num_segments",
    "convert_attribute",
}
# No command line can hold what these take, so a command's user needs another way.
PYTHON_ONLY = ("example_inputs", "dynamic_axes")
# Only a Python program can give a module.
FOR_PYTHON = ("A module needs",)


def messages():
    """Every sentence in the source that is no docstring, with `{}` for what is filled in."""
    for path in (p for top in ("sdk", "agent", "host_tools") for p in (ROOT / top).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                skipped.update(map(id, node.values))
                parts = (x.value if isinstance(x, ast.Constant) else "{}" for x in node.values)
                text = "".join(parts)
            elif isinstance(node, ast.Constant) and id(node) not in skipped:
                text = node.value
            else:
                continue
            if isinstance(text, str) and " " in text:
                yield f"{path.relative_to(ROOT)}:{node.lineno}", text


def unknown_in(text):
    wrong = []
    for sentence in re.split(r"(?<=[.;]) |\n", text):
        ours = re.split(OTHER_PROGRAMS + r"(?![=\]:]) (?=[-{a-z])", sentence)[0]
        wrong += [flag for flag in flags(ours) if flag[1] == "-" and flag not in OUR_FLAGS]
    for command in re.findall(r"(?:`|: |sudo )(edge(?:-agent)? [a-z][^`&;,\n]*)", text):
        wrong += wrong_in(re.split(r"\.(?: |$)", command)[0])
    for package, name in re.findall(r"(?<![\w.])(sdk|host_tools)\.(\w+)(?![\w.:]*[:.]\w)", text):
        wrong += [name] * (name not in {"sdk": sdk, "host_tools": host_tools}[package].__all__)
    given = re.findall(r"(?i:give|pass|add|with|use) `?([a-z_]+)=(?:True|False|None)", text)
    wrong += [name for name in given if name not in KEYWORDS]
    wrong += [x for x in re.findall(r"\bEDGE_[A-Z_]*[A-Z]\b", text) if f"env {x}" not in PUBLIC]
    wrong += [x for x in re.findall(r"docs/[\w/-]+\.md", text) if not (ROOT / x).exists()]
    for extras in re.findall(r"edgeship\[([\w,-]+)\]", text):
        wrong += [extra for extra in extras.split(",") if extra not in EXTRAS]
    if not flags(text) and not text.startswith(FOR_PYTHON):
        wrong += [name for name in PYTHON_ONLY if name in text]
    return [each for each in wrong if each not in OF_OTHERS]


def test_each_message_names_only_what_exists():
    found = list(messages())
    assert sum(bool(flags(text)) for _, text in found) > 100
    assert {place: wrong for place, text in found if (wrong := unknown_in(text))} == {}


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r'^\| "(.+?)" \|', page, re.MULTILINE)
    said = "\n".join(text for _, text in messages())
    assert len(quoted) > 20
    assert [each for each in quoted if each not in said] == []


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("Add --samples, or --sample.", "--sample"),
        ("Run: edge build FILE --to onnx", "--to"),
        ("Enrol it with `edge device enrol`.", "enrol"),
        ("Call sdk.open first.", "open"),
        ("To go on, pass yes=True.", "yes"),
        ("Set EDGE_HOUSE for it.", "EDGE_HOUSE"),
        ("See docs/how-to/nothing.md for more.", "docs/how-to/nothing.md"),
        ("Run: pip install --user edgeship[nothing]", "nothing"),
        ("Argument 'sr' is a number. Give it in example_inputs.", "example_inputs"),
    ],
)
def test_the_check_finds_what_is_wrong(text, wrong):
    assert unknown_in(text)[-1] == wrong


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (b"\x14\0\0\0ORTM", "ORT format.*Give the .onnx file"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b'\x40\0\0\0\0\0\0\0{"weight"', "safetensors"),
        (b"\n<!DOCTYPE html>", "web page"),
    ],
)
def test_a_sound_file_of_another_format_is_not_called_truncated(tmp_path, head, kind):
    (tmp_path / "model").write_bytes(head + bytes(100))
    with pytest.raises(InputError, match=kind):
        host_tools.simplify(tmp_path / "model", tmp_path / "out.onnx")


def test_a_file_that_needs_converting_is_not_taken_for_a_deployed_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.pt2").write_bytes(b"PK")
    with pytest.raises(InputError, match="edge convert"):
        sdk.load("m.pt2")


def test_a_keyword_that_no_command_has_is_not_sent_to_another():
    with pytest.raises(InputError, match="no option 'yes'"):
        host_tools.deploy("m.edge", yes=True)


def test_an_fp16_model_is_told_why_it_has_no_int8_form(tmp_path):
    text = "g (float16[N,8] x) => (float16[N,8] y) { y = MatMul(x, w) }"
    path = models.save(tmp_path / "m.onnx", text, w=models.normal(8, 8).astype("float16"))
    with pytest.raises(NotApplicableError, match=r"are fp16.*give the float32 model"):
        DynamicInt8(load_model(path), (), False, tmp_path)
