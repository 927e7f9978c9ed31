"""The executable cache on disk. Any error in it costs at most a compilation.

An entry is machine code, so it is read only if no other user could have written it. Its name is a
hash of everything that it depends on, and a checksum binds its content to that name.
"""

import hashlib
import os
import platform
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jaxlib
import numpy as np
import platformdirs

from jetjax._runtime.files import replace_atomically

_MAX_BYTES = 2**30  # above this total, the oldest entries are evicted
_WRITABLE_BY_OTHERS = 0o022
_SUFFIX = ".jetjax"
# Eviction deletes only files with these names: the directory may also hold the user's own.
_ENTRY_PATTERN = re.compile(r"(?P<temporary>\.tmp-[0-9a-f]{8}-)?[0-9a-f]{64}\.jetjax")
_TEMPORARY_FILE_TIMEOUT_SECONDS = 3600  # an older temporary file was left by a killed process


def get_cache_directory() -> Path:
    """Return the root of jetjax's cache, which `JETJAX_CACHE_DIR` overrides."""
    return Path(os.environ.get("JETJAX_CACHE_DIR") or platformdirs.user_cache_dir("jetjax"))


def get_entry_path(key: object) -> Path:
    """Return the path of the entry for `key`, whose `repr` must identify it completely."""
    settings = [x for x in jax.config.values.items() if not re.search("cache|default_device", x[0])]
    text = repr((key, _describe_environment(), sorted(settings)))
    return get_cache_directory() / "kernels" / (hashlib.sha256(text.encode()).hexdigest() + _SUFFIX)


def read_entry(path: Path) -> bytes | None:
    """Return the content of an entry, or None if it is missing, corrupt or untrusted."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.getuid() and not status.st_mode & _WRITABLE_BY_OTHERS:
            checksum, content = file.read(32), file.read()
            return content if checksum == _compute_checksum(path, content) else None
    return None


def write_entry(path: Path, content: bytes) -> None:
    """Write an entry atomically and evict old ones. Errors are ignored."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.touch(0o600, exist_ok=False)
            temporary_path.write_bytes(_compute_checksum(path, content) + content)
        _evict_entries(path.parent)


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _evict_entries(directory: Path) -> None:
    """Delete abandoned temporary files, and the oldest entries above `_MAX_BYTES`."""
    entries = []
    for path in directory.iterdir():
        match = _ENTRY_PATTERN.fullmatch(path.name)
        if not match:
            continue
        with suppress(FileNotFoundError):  # another process renamed or evicted it
            status = path.stat()
            if not match["temporary"]:
                entries.append((status.st_mtime, status.st_size, path))
            elif status.st_mtime < time.time() - _TEMPORARY_FILE_TIMEOUT_SECONDS:
                path.unlink()
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > _MAX_BYTES:
            path.unlink(missing_ok=True)


@cache
def _describe_environment() -> tuple[object, ...]:
    """Return a hash of jetjax's source, the library versions, their flags and the CPU."""
    package = Path(__file__).parents[1]
    source = b"".join(x.read_bytes() for x in sorted(package.rglob("*")) if _is_source_file(x))
    versions = platform.python_version(), jax.__version__, jaxlib.__version__, np.__version__
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return hashlib.sha256(source).hexdigest(), versions, flags, _describe_cpu()


def _is_source_file(path: Path) -> bool:
    return path.suffix in (".py", ".txt")


def _describe_cpu() -> object:
    """Return its instruction sets, so that identical cluster nodes share entries; else the host."""
    with suppress(OSError, IndexError):
        return re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[0]
    return platform.uname()
