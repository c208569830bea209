"""Refuses a file that cannot be a model or a model's weights."""

from pathlib import Path

from sdk.base.text import file_trouble
from sdk.errors import InputError
from sdk.runtimes.model_formats import HEAD_BYTES

_LFS_POINTER = b"version https://git-lfs"


def check_file(path: Path) -> bytes:
    """Refuse what cannot be a model of any format; return the file's first bytes."""
    try:
        if path.is_dir():
            raise InputError(f"'{path}' is a folder. Give the model file in it.")
        if not path.exists():
            raise InputError(f"'{path}' does not exist. Check the path.")
        if not path.is_file():
            raise InputError(f"'{path}' is not a regular file. Save the model to a file first.")
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as cause:
        raise InputError(file_trouble(cause, "read", path)) from cause
    check_head(head, f"'{path}'")
    return head


def check_head(head: bytes, label: str) -> None:
    if not head:
        raise InputError(f"{label} is empty. Export or download it again.")
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself. Run: git lfs pull")


def invalid_model(label: str, problem: str) -> InputError:
    return InputError(f"{label} is not a valid ONNX model: {problem}. Export it again.")
