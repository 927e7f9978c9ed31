"""Detection of a file's format from its signature, since a name like `jets.root.1` has none."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from jetjax.errors import InputError

Format = Literal["npz", "npy", "hdf5", "parquet", "root", "text"]

_SIGNATURES: dict[bytes, Format] = {
    b"PK\3\4": "npz",
    b"PK\5\6": "npz",  # an empty archive
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
    b"PAR1": "parquet",
    b"root\0": "root",
}


def detect_format(path: Path) -> Format:
    """Return the file's format. Any unknown signature is "text", which may be compressed."""
    if not path.exists():
        raise InputError("no such file or directory")
    if not path.is_file():
        raise InputError("is a directory or a pipe, not a file")
    with path.open("rb") as file:
        first_bytes = file.read(6)
    if not first_bytes:
        raise InputError("is empty")
    for signature, file_format in _SIGNATURES.items():
        if first_bytes.startswith(signature):
            return file_format
    return "text"


@contextmanager
def wrap_decode_errors(format_name: str) -> Iterator[None]:
    """Convert any exception that a library raises on a corrupt file to an `InputError`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"is truncated or damaged, and cannot be read as {format_name}: {cause}"
        ) from error
