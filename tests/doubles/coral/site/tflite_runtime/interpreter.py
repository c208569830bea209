"""tflite-runtime with libedgetpu: LiteRT's real interpreter, and a delegate that is a lock file."""

import fcntl
import os
import weakref
from pathlib import Path

from ai_edge_litert import interpreter as litert

_MARK = b"DWN1 double"
_REMEMBERED_ANSWERS = 32
_opened = weakref.WeakValueDictionary()


class Delegate:
    """The device belongs to one process, until the last of that process's delegates is gone."""

    def __init__(self, device):
        self._file = Path(device).open("rb")  # noqa: SIM115 - held for as long as the delegate
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.environ["DOUBLE_EDGETPU_OPENS"]:
            raise OSError("the driver could not set up its interrupts")
        # The gasket driver names the holder here. A caller reads it only after a failed open.
        Path(device).parents[1].joinpath("sys/class/apex/apex_0/device_owner").write_text(
            f"{os.getpid()}\n"
        )

    def __del__(self):
        if hasattr(self, "_file"):
            self._file.close()


def load_delegate(library, options=None):
    if library != "libedgetpu.so.1":
        raise OSError(f"{library}: cannot open shared object file: No such file or directory")
    try:
        delegate = _opened.get(os.getpid()) or Delegate(os.environ["DOUBLE_EDGETPU"])
    except OSError:
        raise ValueError(f"Failed to load delegate from {library}\n") from None
    _opened[os.getpid()] = delegate
    return delegate


def Interpreter(model_path=None, model_content=None, experimental_delegates=None, num_threads=None):
    if not experimental_delegates:
        return litert.Interpreter(model_path, model_content, num_threads=num_threads)
    (delegate,) = experimental_delegates
    return _EdgeTpuInterpreter(model_content or Path(model_path).read_bytes(), delegate)


class _EdgeTpuInterpreter(litert.Interpreter):
    def __init__(self, data, delegate):
        _, found, rest = data.partition(_MARK)
        # The real one would run such a file on the CPU without a word.
        assert found, "the Edge TPU was given a file that is not compiled for it"
        super().__init__(model_content=rest[8 : 8 + int.from_bytes(rest[:8], "little")])
        self._device, self._fed, self._answers = delegate, {}, {}

    def _get_full_signature_list(self):
        return {}

    def resize_tensor_input(self, *arguments, **options):
        raise RuntimeError("the shapes of a compiled model are fixed")

    def set_tensor(self, index, value):
        super().set_tensor(index, value)
        self._fed[index] = value.tobytes()

    def invoke(self):
        key = tuple(sorted(self._fed.items()))
        if key not in self._answers:
            if len(self._answers) == _REMEMBERED_ANSWERS:
                self._answers.clear()
            super().invoke()
            read, outputs = super().get_tensor, self.get_output_details()
            self._answers[key] = {output["index"]: read(output["index"]) for output in outputs}
        self._answer = self._answers[key]

    def get_tensor(self, index):
        return self._answer[index].copy()
