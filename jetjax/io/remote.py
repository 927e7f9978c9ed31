"""Remote files. Each is downloaded through fsspec to a temporary file, which the readers open.

Readers therefore never see a network error, and a server needs no support for range requests.
"""

import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from jetjax._runtime import files
from jetjax._runtime.urls import format_source, is_url, redact_urls, split_query
from jetjax.errors import InputError, prefix_errors

TIMEOUT_SECONDS = 60.0  # for an HTTP connection, and between packets; a transfer has no limit

_LENGTH_HEADERS = ("Content-Length", "Transfer-Encoding")
_GLOB_COMPONENT = re.compile(r"(?<!/)/+(?=[^/]*[*\[])")


@dataclass(unsafe_hash=True, repr=False)
class Url:
    """A URL, which is formatted without its credentials.

    Attributes:
        address: the full URL, which must never be printed or recorded.
        local_copy: the downloaded file, within `fetch_file`.
        checksum: the SHA-256 of the first download, which any later one must match.
    """

    address: str
    local_copy: Path | None = field(default=None, compare=False)
    checksum: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return format_source(self.address)

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (str(self),)  # worker processes use a URL only in messages

    def __truediv__(self, relative_path: str) -> Url:
        """Append a path. The credentials and the query are retained."""
        base, query = split_query(self.address)
        return Url(posixpath.join(base, relative_path.lstrip("/")) + query)

    @property
    def parent(self) -> Url:
        base, query = split_query(self.address)
        return Url(posixpath.dirname(base) + query)

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).rstrip("/"))

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def resolve(self) -> Url:
        return self


type Location = Path | Url


def parse_location(source: files.PathLike) -> Location:
    """Return a `Url` for a remote file, and a `Path` for a local one."""
    # `Path` collapses the two slashes of a URL.
    text = re.sub(r"^(https?:/)(?=[^/])", r"\1/", os.fspath(source))
    if text.startswith("file://"):
        return Path(unquote(text.removeprefix("file://")))
    return Url(text) if is_url(text) else Path(text).expanduser()


@contextmanager
def fetch_file(location: Location) -> Iterator[Path]:
    """Yield a local path with the content of `location`. Nested calls share one download."""
    if isinstance(location, Path):
        yield location
    elif location.local_copy:
        yield location.local_copy
    else:
        with tempfile.TemporaryDirectory(prefix="jetjax-") as directory:
            path = Path(directory, "download")
            download_file(location, path)
            checksum = files.compute_checksum(path)
            if location.checksum not in (None, checksum):
                raise InputError(f"{location}: changed on the server between two downloads")
            location.local_copy, location.checksum = path, checksum
            try:
                yield path
            finally:
                location.local_copy = None


def identify_location(location: Location) -> dict[str, str]:
    """Return the name and checksum of a local file, or of a remote one that has been fetched."""
    if isinstance(location, Path):
        return files.identify_file(location)
    assert location.checksum is not None
    return {"name": location.name, "sha256": location.checksum}


def download_file(url: Url, destination: Path) -> None:
    """Copy `url` to `destination`, or raise `InputError` unless the copy is known to be whole."""
    is_delimited: list[bool] = []

    async def check_response(response: Any) -> None:
        response.raise_for_status()
        is_delimited.append(any(x in response.headers for x in _LENGTH_HEADERS))

    with prefix_errors(url), _wrap_transfer_errors(url):
        file_system, path = _open_file_system(url.address, raise_for_status=check_response)
        file_system.get_file(path, str(destination))
        is_complete = any(is_delimited)  # aiohttp raises if such a response is truncated
        if not destination.is_file():
            raise InputError("is a directory, not a file")
        size, expected_size = destination.stat().st_size, file_system.size(path)
        if expected_size not in (None, size):
            raise InputError(f"cannot be downloaded: received {size} of {expected_size} bytes")
        if expected_size is None and not is_complete and _is_plain_text(destination):
            raise InputError(
                "the server states no Content-Length, so a truncated download of plain text would "
                "be undetectable; compress the file, or pass a local copy"
            )


def expand_url_glob(pattern: Url) -> list[Url]:
    """Return the URLs that match `*` and `[...]` in the path of `pattern`, in sorted order.

    fsspec's own `glob` would omit a directory whose listing fails.
    """
    base, query = split_query(pattern.address)
    public_base = str(pattern)
    path_start = public_base.find("/", public_base.rindex("://") + 3)
    path = public_base[path_start:] if path_start > 0 else ""
    separator = _GLOB_COMPONENT.search(path)
    if separator is None:
        return [pattern]
    components = path[separator.end() :].rstrip("/").split("/")
    matches = [base.removesuffix(path[separator.end() :])]
    with prefix_errors(pattern), _wrap_transfer_errors(pattern):
        if "**" in components:
            raise InputError("** is not supported in a URL; write one * per directory level")
        for depth, component in enumerate(components, start=1):
            matches = [
                f"{directory}{name}/"
                for directory in matches
                for name, is_directory in _list_directory(directory)
                if fnmatchcase(name, component) and (is_directory or depth == len(components))
            ]
        if not matches:
            raise InputError("no file matches")
    return [Url(match.removesuffix("/") + query) for match in dict.fromkeys(matches)]


def _list_directory(address: str) -> list[tuple[str, bool]]:
    """Return the sorted name of each visible entry, and whether it is a directory."""
    file_system, path = _open_file_system(address)
    entries = {
        (posixpath.basename(entry["name"].rstrip("/")), entry["type"] == "directory")
        for entry in file_system.ls(path, detail=True)
    }
    # An HTML index also has links that sort it, such as "?C=N".
    return sorted(entry for entry in entries if not entry[0].startswith((".", "?", "#")))


def _open_file_system(address: str, **http_options: Any) -> tuple[Any, str]:
    """Return a new fsspec file system, without cached listings, and the path within it."""
    import fsspec  # slow to import

    options: dict[str, Any] = {}
    if address.lower().startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
        # Requoting would invalidate the signature of a presigned URL.
        is_encoded = "%" in split_query(address)[1]
        options = {"timeout": timeout, "encoded": is_encoded, **http_options}
    return fsspec.core.url_to_fs(address, skip_instance_cache=True, **options)


@contextmanager
def _wrap_transfer_errors(url: Url) -> Iterator[None]:
    """Convert any exception to an `InputError`, without chaining: its text may have credentials."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot be downloaded: {_describe_error(error, url)}") from None


def _describe_error(error: BaseException, url: Url) -> str:
    """Return the cause of a failed transfer, in one line without credentials."""
    if isinstance(error, FileNotFoundError):  # fsspec raises it from any failure to get a size
        return _describe_error(error.__cause__, url) if error.__cause__ else "no such file"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    response: Any = error
    if type(error).__name__ == "ClientResponseError":
        return f"HTTP status {response.status}"
    if type(error).__name__ == "ClientPayloadError":
        return "the connection closed before the end of the file"
    # A library may quote any part of the URL, so the words that formatting omits are masked.
    secrets = {*re.findall(r"\w+", f"{url.address} {unquote(url.address)}")}
    secrets -= {*re.findall(r"\w+", str(url))}
    message = redact_urls(next(iter(str(error).splitlines()), type(error).__name__))
    return re.sub(r"\w+", lambda word: "***" if word[0] in secrets else word[0], message)


def _is_plain_text(path: Path) -> bool:
    """Return False for binary and compressed formats, whose readers detect truncation."""
    with path.open("rb") as file:
        return b"\0" not in file.read(2**16)
