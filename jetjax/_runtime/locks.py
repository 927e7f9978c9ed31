"""Exclusive locks on a directory, with or without file-system support for `flock`."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from jetjax.errors import InputError

LOCK_PREFIX = ".lock"  # of the name of every lock file
TEMPORARY_GLOB = f".tmp-{'[0-9a-f]' * 8}-*"  # matches every result of `make_temporary_name`
LEASE_SECONDS = 20.0

_FLOCK_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@dataclass(frozen=True)
class DirectoryLock:
    """A lock that this process has acquired on `directory`."""

    directory: Path
    file_lock: BaseFileLock

    def check_held(self) -> None:
        """Raise `OSError` if the lock is a lease that has been lost, as by a suspended process."""
        lease = self.file_lock
        if not isinstance(lease, SoftFileLease):
            return
        # The heartbeat thread reports a takeover only after two intervals, so read the marker too.
        with suppress(FileNotFoundError):
            if not lease.compromise and str(lease.token) in Path(lease.lock_file).read_text():
                return
        raise OSError(
            f"{self.directory}: this command's lease expired, and another command may have taken "
            "over; stopping without writing"
        )

    def clear_directory(self) -> None:
        """Remove everything in the directory except the lock files."""
        self.check_held()
        for path in self.directory.iterdir():
            if not path.name.startswith(LOCK_PREFIX):
                remove_path(path)


@contextmanager
def lock_directory(directory: Path, display_name: object) -> Iterator[DirectoryLock]:
    """Create and lock `directory`, and remove it on exit if it is empty.

    Temporary files that a killed holder left in it are removed. If another command holds the lock,
    the `InputError` starts with `display_name`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        file_lock = _acquire_file_lock(directory)
    except Timeout as error:
        raise InputError(
            f"{display_name}: another command is writing here, and holds {error.lock_file}"
        ) from None
    try:
        for path in directory.glob(TEMPORARY_GLOB):
            remove_path(path)
        yield DirectoryLock(directory, file_lock)
    finally:
        file_lock.release()
        # Release first: NFS retains an unlinked file while it is open, so `rmdir` would fail.
        with suppress(OSError):
            if all(path.name.startswith(LOCK_PREFIX) for path in directory.iterdir()):
                (directory / LOCK_PREFIX).unlink(missing_ok=True)
                directory.rmdir()


def make_temporary_name(name: str) -> str:
    """Return a unique hidden file name that ends in `name`, and so has the same suffix."""
    return f".tmp-{token_hex(4)}-{name}"


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _acquire_file_lock(directory: Path) -> BaseFileLock:
    """Acquire an `flock`, which ends with its process, or a lease where that is unsupported."""
    file_lock: BaseFileLock = FileLock(directory / LOCK_PREFIX, fallback_to_soft=False)
    try:
        file_lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        file_lock = SoftFileLease(directory / f"{LOCK_PREFIX}-lease", lease_duration=LEASE_SECONDS)
        file_lock.acquire(timeout=1.25 * LEASE_SECONDS)
    return file_lock
