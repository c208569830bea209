"""The fuzzer's targets, which `scripts/fuzz` runs: `python -m tests.fuzzing TARGET SECONDS FOLDER`.

Each feeds bytes to a parser written here. A refusal is an `EdgeError`; any other error is a find.
"""

import contextlib
import io
import json
import os
import socket
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

import atheris
import msgspec
import numpy as np

with atheris.instrument_imports(include=["sdk", "agent", "host_tools", "tomllib"]):
    from agent.http.wire.inference import read_request, write_response
    from host_tools.connection.hub import messages as hub_messages  # noqa: F401 - its messages are fuzzed too
    from host_tools.fleet.key_secret import parse_secret
    from host_tools.hub.config import read_hub_config
    from host_tools.samples.arrays import open_arrays
    from host_tools.samples.class_names import read_class_names
    from sdk.bundle.archive import open_bundle
    from sdk.bundle.manifest import decode_manifest
    from sdk.bundle.signing import Signed
    from sdk.bundle.tensor_file import TensorFile, read_samples
    from sdk.errors import EdgeError
    from sdk.interface import Interface, TensorSpec
    from sdk.ipc import messages
    from sdk.ipc.channel import receive
    from sdk.ipc.memory import Exchange
    from sdk.protocol import presence, records, wire  # noqa: F401
    from sdk.protocol.messages import Message
    from sdk.setup.device_config import parse_config, read_config, render_config
    from sdk.transfer import codec, codec_blocks  # noqa: F401 - or it is not instrumented

from tests.formats import FIRST, first_name


def archive(folder):
    path = folder / "input.edge"

    def run(data):
        if data.startswith(b"{"):  # No mutant of a manifest gets past the seal.
            return decode_manifest(data).blobs
        path.write_bytes(data)
        with open_bundle(path) as bundle:
            return [bundle.extract(blob, folder) for blob in bundle.manifest.blobs]

    seeds = [path.read_bytes() for path in (FIRST / "store/versions").iterdir()]
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        packed = io.BytesIO()
        with zipfile.ZipFile(FIRST / "scaler.edge") as old, zipfile.ZipFile(packed, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name), method)
        seeds.append(packed.getvalue())
    return run, seeds


def delta(folder):
    new, base, packed, out = (folder / name for name in ("new", "base", "packed", "out"))
    base.write_bytes(bytes(range(256)))
    new.write_bytes(bytes(each + (each % 9 == 0) for each in range(200)))

    def run(data):
        packed.write_bytes(data)
        codec.decode(packed, out, 200, base)
        assert out.stat().st_size == 200

    seeds = []
    for spans in ([], *([codec.Span(8, 8, 160, width)] for width in (1, 2, 4, 8))):
        codec.encode(new, packed, base, spans)
        seeds.append(packed.read_bytes())
    return run, seeds


def tensor_file(folder):
    sample = {"x": np.ones((2, 1), "f2"), "s": np.array(["a"]), "b": True, "e": np.ones((0, 3))}
    seed = TensorFile.write(folder / "seed", [sample, {"i": 1}]).path.read_bytes()
    return lambda data: list(read_samples(io.BytesIO(data), len(data))), [seed]


def wire_messages(folder):
    kinds = sorted(Message.__subclasses__(), key=lambda kind: kind.__name__)

    def run(data):
        """The first byte chooses the type; past the last one come the signature and the piece."""
        number, body = sum(data[:1]), data[1:]
        if number < len(kinds):
            message = wire.decode(body, kinds[number])
            wire.decode(wire.encode(message), kinds[number])
        elif number % 2:
            wire.verify(body, kinds[0], [signer], "fleet")
        else:
            assert wire.Piece.decode(body).encode() == body

    seeds = [b"\xfe" + (FIRST / "messages/piece").read_bytes()]
    for number, kind in enumerate(kinds):
        data = (FIRST / "messages" / f"{first_name(kind)}.json").read_bytes()
        signed = msgspec.json.decode(data, type=Signed)
        seeds.append(bytes([number]) + signed.payload.encode())
    signer = signed.key
    return run, [*seeds, b"\xff" + data]


def socket_messages(folder):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    decoders = [msgspec.json.Decoder(each) for each in (messages.FromApp, messages.ToApp)]
    exchange = Exchange(ours)
    Exchange(theirs).send(messages.Call, {"x": np.ones(16), "s": np.array(["a"])})
    call, descriptor = receive(ours, decoders[0])
    exchange.read(call.tensors, descriptor)

    def run(data):
        for decoder in decoders if data else ():
            theirs.send(data)
            with contextlib.suppress(EdgeError):
                message, _ = receive(ours, decoder)
                if isinstance(message, messages.Refusal):
                    raise message.error()
                for view in exchange.read(getattr(message, "tensors", ()), None).values():
                    view.copy()

    seeds = [path.read_bytes() for path in (FIRST / "socket").iterdir()]
    return run, [*seeds, msgspec.json.encode(call)]


def http_tensors(folder):
    specs = [TensorSpec("x", "float32", ("N", 2))]

    def run(data):
        """A line break parts the JSON from the binary data."""
        head, parted, tail = data.partition(b"\n")
        call = read_request(head + tail, len(head) if parted else None, specs, specs)
        for array in call.feeds.values():
            write_response(call, {"x": array}, "model", "version")

    def request(datatype, shape, **content):
        tensor = {"name": "x" if datatype == "FP32" else "y", "datatype": datatype, "shape": shape}
        outputs = [{"name": "x", "parameters": {"binary_data": "data" not in content}}]
        return json.dumps({"id": "1", "inputs": [{**tensor, **content}], "outputs": outputs})

    binary = {"parameters": {"binary_data_size": 8}}
    return run, [
        text.encode()
        for text in (
            request("FP32", [1, 2], data=[[1.5, "NaN"]]),
            request("FP16", [], data=[1e3]),
            request("UINT64", [2, 1, 1], data=[[[1]], [[2**63]]]),
            request("BOOL", [0, 9], data=[]),
            request("BYTES", [1], data=["a"]),
            request("INT16", [4], **binary) + "\n12345678",
            request("BYTES", [1], **binary) + "\n\4\0\0\0text",
            "\n12345678",
        )
    ]


def config(folder):
    path = folder / "config.toml"

    def run(data):
        if data.startswith(b"edgeship-key-"):
            parse_secret(data.decode("latin-1"), "the key")
        path.write_bytes(data)
        with contextlib.suppress(EdgeError):
            read_hub_config(path).own_broker()
        found = read_config(path)
        try:
            assert parse_config(render_config(found), "rendered").name == found.name
        except EdgeError as error:
            raise AssertionError("what was read cannot be read again once written") from error

    names = ("agent.toml", "image.toml", "hub.toml", "operator.key")
    key = "0" * 64
    plain = f'name="a"\nfleet="f"\nroot_key="{key}"\ndevice_key="{key}"\nstore="~/s"\n[broker]\n'
    plain += 'url="mqtt://127.0.0.1:1883"\nusername="u"\nkeepalive=60\n'
    seeds = [(FIRST / name).read_bytes() for name in names]
    return run, [*seeds, plain.encode(), plain.encode("utf-16")]


def samples(folder):
    path, rows = folder / "samples.npz", np.ones((2, 3), "f")

    def run(data):
        path.write_bytes(data)
        open_arrays(path, Interface((TensorSpec("x", "float32", ("N", 3)),), ()), folder)

    seeds = []
    for save in (np.save, np.savez, np.savez_compressed):
        save(file := io.BytesIO(), rows)
        seeds.append(file.getvalue())
    return run, seeds


def class_names(folder):
    def run(data):
        for path in (folder / "names.txt", folder / "names.csv", folder / "names.yaml"):
            path.write_bytes(data)
            with contextlib.suppress(EdgeError):
                msgspec.json.encode(read_class_names(path))

    texts = (
        "a\nb c",
        '0,a\n1,"b, c"',
        '["a", "\\ud83d\\ude00"]',
        "{0: 'a'}",
        "names:\n  0: a",
        '{"names": {"0": "a"}}',
    )
    return run, [text.encode() for text in texts]


TARGETS = (
    archive,
    delta,
    tensor_file,
    wire_messages,
    socket_messages,
    http_tensors,
    config,
    samples,
    class_names,
)


def fuzz(name, seconds, results, scratch):
    """Go on after a find, and keep one input for each place that fails."""
    run, seeds = {target.__name__: target for target in TARGETS}[name](scratch)
    corpus = results / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    finds, count, start = set(), 0, time.process_time()

    def try_input(data):
        nonlocal count
        count += 1
        try:
            run(data)
        except EdgeError:
            pass
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            find = f"{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if find not in finds:
                finds.add(find)
                (results / find).write_bytes(data)
                print(f"Found {results / find}\n{traceback.format_exc()}", flush=True)
        if time.process_time() - start > seconds:
            print(f"{name}: {count} inputs in {seconds:g} CPU s, {len(finds)} finds", flush=True)
            os._exit(bool(finds))  # libFuzzer stops only by the clock on the wall.

    options = [f"-artifact_prefix={results / name}-", "-max_len=16384", "-timeout=120"]
    atheris.Setup([name, *options, str(corpus)], atheris.instrument_func(try_input))
    atheris.Fuzz()


if __name__ == "__main__":
    output = Path(sys.argv[3])
    fuzz(sys.argv[1], float(sys.argv[2]), output, Path(tempfile.mkdtemp(dir=output, prefix=".")))
