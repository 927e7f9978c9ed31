"""Orbax checkpoints of named arrays, with a checksum of each file.

Orbax treats brackets and backslashes in a path as patterns, so it works on a temporary copy.
"""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jetjax._runtime import hosts
from jetjax._runtime.files import (
    compute_checksum,
    read_json,
    replace_atomically,
    verify_checksum,
    write_json,
)
from jetjax._runtime.locks import DirectoryLock, remove_path
from jetjax.errors import InputError
from jetjax.runs import format_1

CHECKSUMS = "checksums.json"
_TEMPORARY_PREFIX = "jetjax-checkpoint-"

Arrays = dict[str, np.ndarray]


def save_checkpoint(
    path: Path, arrays: Mapping[str, Any], metadata: Any = None, lock: DirectoryLock | None = None
) -> None:
    """Write `arrays` and JSON-serializable `metadata` atomically, if `lock` is still held."""
    with _create_orbax_directory() as orbax_directory:
        try:
            # NumPy arrays have no sharding, so they can be restored on any number of devices.
            host_arrays = {name: np.asarray(values) for name, values in arrays.items()}
            _write_with_orbax(orbax_directory, host_arrays, metadata)
        except Exception as error:  # TensorStore raises a ValueError, with no errno attribute
            for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                if os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code), tempfile.gettempdir()) from None
            raise
        checksums = {
            file.relative_to(orbax_directory).as_posix(): compute_checksum(file)
            for file in _list_files(orbax_directory)
        }
        write_json(orbax_directory / CHECKSUMS, checksums)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path, lock) as temporary_path:
            _copy_tree(orbax_directory, temporary_path)
            if lock:
                lock.check_held()
            remove_path(path)  # a rename cannot replace a directory that has content


def load_checkpoint(path: Path) -> tuple[Arrays, Any]:
    """Return the arrays and metadata of a checkpoint, or raise `InputError` if it is damaged."""
    has_checksums = (path / CHECKSUMS).exists()
    if has_checksums:
        for name, expected in read_json(path / CHECKSUMS, dict[str, str]).items():
            verify_checksum(path / name, expected)
    with _create_orbax_directory() as orbax_directory:
        _copy_tree(path, orbax_directory)
        try:
            arrays, metadata = _read_with_orbax(orbax_directory)
        except Exception as error:  # Orbax and TensorStore raise many types
            raise InputError(f"{path}: is missing or damaged ({type(error).__name__})") from error
    if not has_checksums:
        format_1.check_magnitudes(arrays, path)
    return arrays, metadata


def _check_shapes(saved: Mapping[str, Any], expected: Mapping[str, Any], path: Path) -> None:
    """Raise `InputError` unless the arrays `saved` at `path` have the expected names and shapes."""
    for name in sorted(saved.keys() | expected.keys()):
        saved_shape = saved[name].shape if name in saved else "absent"
        expected_shape = expected[name].shape if name in expected else "absent"
        if saved_shape != expected_shape:
            raise InputError(
                f"{path}: {name} is {saved_shape} there, but {expected_shape} in this tagger"
            )


class Checkpoints:
    """A directory of checkpoints named by training step. Only the latest is retained.

    `save` and `restore` are collectives: every process of a job must call them.
    """

    def __init__(self, directory: Path, lock: DirectoryLock | None = None) -> None:
        self._directory = directory
        self._lock = lock

    def find_latest(self) -> Path | None:
        """Return the path of the checkpoint with the highest step, if there is one."""
        paths = (path for path in self._directory.glob("*") if path.name.isdigit())
        return max(paths, key=lambda path: int(path.name), default=None)

    def save(self, step: int, tree: Any, metadata: Any) -> None:
        """Save a pytree and JSON-serializable `metadata`, and remove earlier checkpoints."""
        hosts.broadcast_from_primary(
            lambda: self._save_and_prune(self._directory / str(step), tree, metadata)
        )

    def restore(self, like: Any) -> tuple[Any, Any] | None:
        """Return the latest pytree, with the structure of `like`, and its metadata; or None."""
        saved = hosts.broadcast_from_primary(lambda: self._load_latest(_flatten_by_name(like)))
        if saved is None:
            return None
        leaves, metadata = saved
        return jax.tree.unflatten(jax.tree.structure(like), leaves), metadata

    def _save_and_prune(self, path: Path, tree: Any, metadata: Any) -> None:
        save_checkpoint(path, _flatten_by_name(tree), metadata, self._lock)
        for earlier_path in set(self._directory.iterdir()) - {path}:
            remove_path(earlier_path)

    def _load_latest(self, expected: dict[str, Any]) -> tuple[list[np.ndarray], Any] | None:
        path = self.find_latest()
        if path is None:
            return None
        try:
            arrays, metadata = load_checkpoint(path)
        except InputError as error:
            raise InputError(f"{error}; remove {path} to train from the start") from error
        arrays = format_1.rename_numbered_arrays(arrays, list(expected))
        _check_shapes(arrays, expected, path)
        return [arrays[name] for name in expected], metadata


def _flatten_by_name(tree: Any) -> dict[str, Any]:
    """Return the leaves in order, by key path, without Flax's version-dependent suffix."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="-")
        .removesuffix("-value")
        .removesuffix("-raw_value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _copy_tree(source: Path, target: Path) -> None:
    """Copy a directory. `shutil.copytree` would turn an `OSError` into a list of strings."""
    for file in _list_files(source):
        destination = target / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)


def _write_with_orbax(path: Path, arrays: Arrays, metadata: Any) -> None:
    """Write from process 0 alone. Orbax's v1 `save` would wait for every process to call it."""
    import orbax.checkpoint as ocp  # takes half a second

    options = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(path, arrays, custom_metadata={"notes": metadata})


def _read_with_orbax(path: Path) -> tuple[Arrays, Any]:
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        return ocp.load(path), ocp.metadata(path).custom_metadata["notes"]


@contextmanager
def _create_orbax_directory() -> Iterator[Path]:
    """Yield a temporary path that has no special characters."""
    # Orbax logs a traceback for each task that fails, and then raises the first error.
    logging.getLogger("asyncio").addFilter(_is_unrelated_to_checkpoints)
    logging.getLogger("absl").addFilter(_is_unrelated_to_checkpoints)
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX) as directory:
        yield Path(directory, "checkpoint")


def _is_unrelated_to_checkpoints(record: logging.LogRecord) -> bool:
    return _TEMPORARY_PREFIX not in f"{record.getMessage()} {record.exc_info}"
