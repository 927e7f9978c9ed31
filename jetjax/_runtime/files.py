"""Atomic writes, checksums, and JSON and TOML records."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from jetjax._runtime.locks import (
    LOCK_PREFIX,
    TEMPORARY_GLOB,
    DirectoryLock,
    lock_directory,
    make_temporary_name,
    remove_path,
)
from jetjax.errors import InputError

type PathLike = str | os.PathLike[str]

MANIFEST = "_store.json"  # Parquet readers skip names that start with an underscore

_DIGEST_KEYS = "data", "columns", "init", "calibrated"
_OPEN_DESCRIPTORS = Path("/proc/self/fd")


def check_output_is_new(out: Path) -> None:
    """Raise `InputError` if `out` holds a result, or is in a store, which is read as one table."""
    if re.fullmatch(r"\w\w+:", "".join(out.parts[:1])):  # `Path` has collapsed the two slashes
        raise InputError(f"`out` must be a local path, not a URL of protocol {out.parts[0][:-1]}")
    for directory in out.resolve().parents:
        if (directory / MANIFEST).is_file():
            raise InputError(f"{out}: is inside the store {directory}; choose an output outside it")
    if out.exists() and not (out.is_dir() and all(map(_is_temporary, out.iterdir()))):
        raise InputError(f"{out}: already holds another result; choose a new output or remove it")


def _is_temporary(path: Path) -> bool:
    return path.name.startswith(LOCK_PREFIX) or path.match(TEMPORARY_GLOB)


@contextmanager
def replace_atomically(path: Path, lock: DirectoryLock | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success.

    Args:
        path: the destination. An existing file is replaced.
        lock: if given, the temporary path is in the locked directory, where the next holder removes
            it after a kill, and the rename happens only if the lock is still held.
    """
    temporary_path = (lock.directory if lock else path.parent) / make_temporary_name(path.name)
    try:
        yield temporary_path
        if lock:
            lock.check_held()
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def get_staging_directory(out: Path) -> Path:
    """Return the hidden sibling of `out` that holds its unfinished work."""
    target = out.resolve()
    return target.with_name(f".{target.name}.partial")


@contextmanager
def create_atomically(out: Path) -> Iterator[Path]:
    """Like `replace_atomically`, but for a new result: raise `InputError` if `out` holds one."""
    check_output_is_new(out)
    with (
        lock_directory(get_staging_directory(out), out) as lock,
        replace_atomically(out.resolve(), lock) as temporary_path,
    ):
        yield temporary_path
        check_output_is_new(out)


@contextmanager
def open_atomically(out: Path) -> Iterator[BinaryIO]:
    """Like `create_atomically`, but yield an open file.

    On file systems with `O_TMPFILE`, it has no name until it is complete, so a kill leaves nothing.
    """
    check_output_is_new(out)
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor = _open_unnamed_file(target.parent)
    if descriptor is None:
        with create_atomically(out) as path, path.open("w+b") as file:
            yield file
        return
    try:
        with os.fdopen(descriptor, "w+b", closefd=False) as file:  # uproot closes what it is given
            yield file
        check_output_is_new(out)
        os.link(_OPEN_DESCRIPTORS / str(descriptor), target, follow_symlinks=True)
    finally:
        os.close(descriptor)


def _open_unnamed_file(directory: Path) -> int | None:
    """Return the descriptor of a linkable unnamed file in `directory`, or None if unsupported."""
    if hasattr(os, "O_TMPFILE") and _OPEN_DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def wait_for_file(path: Path, timeout_seconds: float = 120) -> None:
    """Poll until `path` is visible on this host, or raise `InputError` after `timeout_seconds`.

    NFS may cache the absence of a file for a minute.
    """
    deadline = time.monotonic() + timeout_seconds
    while not path.is_file():
        if time.monotonic() > deadline:
            raise InputError(
                f"{path}: is not visible on this host after {timeout_seconds:g} s; "
                "use a file system that all hosts share"
            )
        for directory in reversed(path.absolute().parents):
            with suppress(OSError):  # opening a directory makes NFS revalidate its cache
                os.scandir(directory).close()
        time.sleep(0.2)


def get_versions(*packages: str) -> dict[str, str]:
    """Return the installed versions of jetjax and `packages`, by name."""
    return {name: version(name) for name in ("jetjax", *packages)}


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify_file(path: Path) -> dict[str, str]:
    """Return the name and checksum by which a result records an input file."""
    return {"name": path.name, "sha256": compute_checksum(path)}


def verify_checksum(path: Path, expected: str | None) -> Path:
    """Return `path`, or raise `InputError` if `expected` is given and is not its SHA-256."""
    if expected is not None and not (path.is_file() and compute_checksum(path) == expected):
        raise InputError(f"{path}: is missing or damaged: it does not have the recorded checksum")
    return path


class Mismatch(NamedTuple):
    """A field, named `key`, in which a stored record differs from the requested one."""

    key: str
    stored: Any
    requested: Any

    def __str__(self) -> str:
        is_nested = isinstance(self.stored, list | dict) or isinstance(self.requested, list | dict)
        if is_nested or self.key in _DIGEST_KEYS:
            return f"other {self.key}"
        return f"{self.key} = {self.stored}, not {self.requested}"


def find_mismatch(stored: Any, requested: Any, key: str = "") -> Mismatch | None:
    """Return the first innermost field in which two records differ as JSON, if any."""
    stored = msgspec.json.decode(msgspec.json.encode(stored))
    requested = msgspec.json.decode(msgspec.json.encode(requested))
    if stored == requested:
        return None
    if not (isinstance(stored, dict) and isinstance(requested, dict)):
        return Mismatch(key, stored, requested)
    for inner_key in requested | stored:
        if mismatch := find_mismatch(stored.get(inner_key), requested.get(inner_key), inner_key):
            return mismatch
    return None


def write_json(path: Path, record: object, lock: DirectoryLock | None = None) -> None:
    """Write `record` as indented JSON, with `replace_atomically`."""
    with replace_atomically(path, lock) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_json[Record](path: Path, record_type: type[Record]) -> Record:
    """Read and validate a JSON file that jetjax wrote."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=record_type)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


class _VersionedRecord(msgspec.Struct):
    format_version: int


def read_format_version(path: Path, max_version: int) -> int:
    """Return the format version of a JSON record, or raise `InputError` above `max_version`."""
    format_version = read_json(path, _VersionedRecord).format_version
    if format_version > max_version:
        raise InputError(
            f"{path}: has format_version {format_version}, but this release reads up to "
            f"{max_version}; upgrade jetjax"
        )
    return format_version


def read_toml[Record](path: Path, record_type: type[Record], name: object = None) -> Record:
    """Read and validate a TOML file that a user wrote. Errors give `name`, or else `path`."""
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=record_type)
    except UnicodeDecodeError as error:
        raise InputError(f"{name or path}: is not UTF-8 text; save it as UTF-8") from error
    except msgspec.DecodeError as error:
        raise InputError(f"{name or path}: {error}") from error
