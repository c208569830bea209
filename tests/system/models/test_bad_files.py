"""A file that is past a limit, lies or is out of reach gets a refusal that says why, and soon."""

import os
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest

from sdk.accuracy.replay.golden import read_tensors
from sdk.base.process import Child
from sdk.bundle.blob import Blob
from sdk.errors import BundleError, ChildError, InputError
from sdk.limits import GIB, MIB
from sdk.setup.device_config import render_config
from sdk.transfer import codec
from tests.bundles import Keys, scaler
from tests.host_tools.builder import models
from tests.system import bombs, capped
from tests.system.bombs import bomb, npy, zipped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

KEYS = Keys()
BUILD = "edge build scaler.onnx --variant onnx-fp32 --no-cache -o out.edge"
BUILD_IMAGES = "edge build images.onnx --preprocess yolo --no-cache -o out.edge"


class Cell:
    """The capped process and its working folder. A case that kills it does not fail the next."""

    def __init__(self, folder):
        self.folder, self.child = folder, None
        (folder / "scaler.onnx").write_bytes(scaler(2))
        models.save(folder / "images.onnx", "g (float[1,3,8,8] x) => (float[1,3,8,8] y) {y=Neg(x)}")
        (folder / "agent.toml").write_text(render_config(KEYS.config(folder / "store")))

    def call(self, function, *arguments):
        if self.child is None or not self.child.alive:
            home = str(self.folder / "home")
            self.child = Child({"EDGE_HOME": home, "OPENBLAS_NUM_THREADS": "1"})
            self.child.call(capped.confine, self.folder, timeout=300)
        return self.child.call(capped.capped, function, *arguments, timeout=300)

    def refusal(self, line, status=2):
        ended, result = self.call(capped.command, line)
        assert ended == status, result
        return result["error"]

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    def bundle_refusals(self, name):
        # The agent does not unpack a file that an earlier case has left it.
        shutil.rmtree(self.folder / "store", ignore_errors=True)
        with pytest.raises(InputError) as loading:
            self.call(capped.load, name)
        lines = (f"edge inspect {name}", f"edge-agent load {name} --config agent.toml")
        return [str(loading.value), *map(self.refusal, lines)]


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    made = Cell(tmp_path_factory.mktemp("cell"))
    yield made
    if made.child:
        made.child.close()


def cases(table):
    return pytest.mark.parametrize(("make", "said"), table.values(), ids=table)


def test_the_cap_stops_a_bomb_and_lets_good_files_through(cell, tmp_path):
    with pytest.raises(ChildError, match="MemoryError"):
        cell.call(bytearray, capped.MEMORY_BYTES)
    np.savez(cell.folder / "good.npz", x=models.normal(4, 4))
    assert cell.call(capped.command, f"{BUILD} --samples good.npz")[0] == 0
    # Members that the manifest does not name are never unpacked, wherever they point.
    strays = {"../escaped": b"?", f"{tmp_path}/escaped": b"?", "files/unnamed": bomb()}
    cell.write("good.edge", zipped(bombs.bundle_members(KEYS, tmp_path) | strays))
    assert cell.call(capped.load, "good.edge")
    assert cell.call(capped.command, "edge inspect good.edge")[0] == 0
    assert not list(cell.folder.parent.glob("escaped")) + list(tmp_path.glob("escaped"))


@cases(
    {
        "manifest bomb": (lambda good: zipped(good | {"manifest.json": bomb()}), "limit of 16 MiB"),
        "seal bomb": (lambda good: zipped(good | {"seal.json": bomb()}), "limit of 16 MiB"),
        "size understated": (lambda good: zipped(good | {"seal.json": bomb(stated=9)}), "Bad CRC"),
        "deep JSON": (lambda good: zipped(good | {"seal.json": b'{"a":' * MIB}), "malformed"),
        "bzip2": (lambda good: zipped(good, zipfile.ZIP_BZIP2), "other than deflate"),
        "endless index": (lambda good: bombs.endless_index(), "limit of 1 MiB"),
    }
)
def test_a_bundles_zip(cell, tmp_path, make, said):
    cell.write("bad.edge", make(bombs.bundle_members(KEYS, tmp_path)))
    for refusal in cell.bundle_refusals("bad.edge"):
        assert said in refusal


def model_file(content=None, **claims):
    def change(manifest, members):
        file = manifest["variants"][0]["file"]
        if content:
            members[f"files/{file['sha256']}"] = content()
        file.update(claims)

    return change


def many_files(manifest, members):
    [variant] = manifest["variants"]
    manifest["variants"] = [
        variant | {"file": {"sha256": f"{n:064}", "size": 1}} for n in range(300)
    ]


def huge_golden(manifest, members):
    manifest["golden"]["inputs"]["size"] = GIB


@cases(
    {
        "huge file": (model_file(size=65 * GIB), "limit of 64 GiB"),
        "size overstated": (model_file(size=MIB), "cut short"),
        "file bomb": (model_file(bomb), "does not match its hash"),
        "path outside": (model_file(sha256="../../escaped"), "not a SHA-256"),
        "many files": (many_files, "limit of 256"),
        "huge golden": (huge_golden, "limit of 512 MiB"),
    }
)
def test_a_signed_manifest(cell, tmp_path, make, said):
    cell.write("bad.edge", zipped(bombs.bundle_members(KEYS, tmp_path, make)))
    for refusal in cell.bundle_refusals("bad.edge"):
        assert said in refusal


@cases(
    {
        "huge header": (lambda: bombs.tensors(length=2**32 - 1), "limit of 1 MiB"),
        "huge shape": (lambda: bombs.tensors(shape=[2**20, 2**20]), "damaged"),
        "endless shape": (lambda: bombs.tensors(shape=[2**62] * 45_000), "damaged.{,200}$"),
        "negative shape": (lambda: bombs.tensors(shape=[-1, 4]), "negative"),
        "size overstated": (lambda: bombs.tensors(size=2**40), "cut short"),
        "many samples": (lambda: bombs.tensors(samples=100_000), "1 to 64 golden samples"),
    }
)
def test_a_golden_file(cell, make, said):
    with pytest.raises(BundleError, match=said):
        cell.call(read_tensors, cell.write("golden", make()))


def test_a_bad_golden_file_is_rejected_by_the_agent(cell, tmp_path):
    def change(manifest, members):
        blob = Blob.of_bytes(data := bombs.tensors(length=2**32 - 1))
        manifest["golden"]["inputs"] = {"sha256": blob.sha256, "size": blob.size}
        members[f"files/{blob.sha256}"] = data

    cell.write("bad.edge", zipped(bombs.bundle_members(KEYS, tmp_path, change)))
    status, result = cell.call(capped.command, "edge-agent load bad.edge --config agent.toml")
    assert (status, result["state"]) == (1, "rejected") and "limit of 1 MiB" in str(result)


@cases(
    {
        "bomb": (lambda: bombs.parcel(MIB, bombs.zstd_bomb(bombs.BOMB_BYTES)), "wrong size"),
        "size understated": (lambda: bombs.parcel(MIB, bombs.zstd_bomb(MIB)), "decompression"),
        "size overstated": (lambda: bombs.parcel(2**60), f"not {MIB}"),
        "huge frame": (lambda: bombs.parcel(MIB, length=2**32 - 1), "too long"),
        "many spans": (lambda: bombs.parcel(MIB, spans=2**32 - 1), "limit of 65536"),
    }
)
def test_a_parcel(cell, make, said):
    """This is the call that the agent makes in its child process."""
    with pytest.raises(BundleError, match=said):
        cell.call(codec.decode, cell.write("parcel", make()), cell.folder / "decoded", MIB)
    assert not (cell.folder / "decoded").exists()


@cases(
    {
        "huge shape": (lambda: npy((2**40, 4)), "damaged"),
        "impossible shape": (lambda: npy((2**70, 4)), "damaged"),
        "empty strings": (lambda: npy((1, 2**40), "<U0"), "limit of 1 GiB"),
        "huge member": (lambda: zipped({"x.npy": npy((2**40, 4))}), "damaged"),
        "bomb": (lambda: zipped({"x.npy": bomb(stated=65 * GIB)}), "limit of 64 GiB"),
        "size understated": (lambda: zipped({"x.npy": bomb(npy((99, 4)), stated=200)}), "Bad CRC"),
        "bzip2": (lambda: zipped({"x.npy": npy((0, 4))}, zipfile.ZIP_BZIP2), "other than deflate"),
        "many members": (
            lambda: zipped(dict.fromkeys(map("{}.npy".format, range(99)), bomb(zeros=15 * MIB))),
            "no array for the input",
        ),
        "endless index": (bombs.endless_index, "limit of 1 MiB"),
        "path outside": (lambda: zipped({"../x.npy": npy((0, 4))}), "no array for the input"),
    }
)
def test_arrays(cell, make, said):
    cell.write("bad.npz", make())
    assert said in cell.refusal(f"{BUILD} --samples bad.npz")


@pytest.mark.parametrize("samples", ["huge/0.npy", "huge"])
def test_one_huge_sample(cell, samples):
    header = npy((1, 2**29))
    os.truncate(cell.write("huge/0.npy", header), len(header) + 2 * GIB)  # A hole takes no disk.
    assert "limit of 1 GiB" in cell.refusal(f"{BUILD} --samples {samples}")


@pytest.mark.parametrize("size", [(13_000, 13_000), (60_000, 60_000), (50_000_000, 1)])
def test_an_image(cell, size):
    cell.write("images/0.png", bombs.png(*size))
    assert "limit of 160,000,000 pixels" in cell.refusal(f"{BUILD_IMAGES} --samples images")


@cases(
    {
        "huge": (lambda: b"a\n" * (9 * MIB), "over 16 MiB"),
        "Python's spelling": (lambda: b"[" + b"'a'," * (3 * MIB) + b"]", "up to 1 MiB"),
        "deep": (lambda: b'{"a":' * 100_000, "no plain list"),
        "too much for a manifest": (lambda: (b'"' * 2_250_000 + b"\n") * 4, "limit of 16 MiB"),
    }
)
def test_class_names(cell, make, said):
    cell.write("names.txt", make())
    assert said in cell.refusal(f"{BUILD} --class-names names.txt")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("edge build {} -o out.edge", "m.onnx"),
        (f"{BUILD} --samples {{}}", "s.npz"),
        (f"{BUILD} --class-names {{}}", "names.txt"),
        ("edge build scaler.onnx --target coral --variant-file edgetpu-int8={} -o out.edge", "m"),
        ("edge deploy {}", "m.onnx"),
        ("edge deploy {}", "m.edge"),
        ("edge inspect {}", "m.edge"),
        ("edge-agent load {} --config agent.toml", "m.edge"),
    ],
)
def test_a_path_that_cannot_be_read(cell, tmp_path, line, name):
    for folder in ("missing", "folder", "unreadable", "closed", "loop"):
        (tmp_path / folder).mkdir()
    (tmp_path / "folder" / name).mkdir()
    (tmp_path / "unreadable" / name).touch(0)
    (tmp_path / "loop" / name).symlink_to(name)
    (tmp_path / "closed").chmod(0)
    (cell.folder / tmp_path.name).symlink_to(tmp_path)  # A short path, with no spaces.
    for folder, said in {
        "missing": "No such file|does not exist",
        "folder": "(?i)is a (directory|folder)|has no images",
        "unreadable": "is not readable|Permission denied.*permissions",
        "closed": "Permission denied.*permissions",
        "loop": "symbolic links|does not exist",
    }.items():
        path = f"{tmp_path.name}/{folder}/{name}"
        refusal = cell.refusal(line.format(path))
        assert path in refusal and re.search(said, refusal) and "Errno" not in refusal, refusal
    (tmp_path / "closed").chmod(0o700)
