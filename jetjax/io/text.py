"""Streaming reads of plain or compressed text files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xopen import xopen

from jetjax.errors import InputError
from jetjax.io.formats import wrap_decode_errors

_CHUNK = 2**20  # characters
_MAX_RECORD = 2**28  # characters; a heavy-ion event has about a tenth of this


def iterate_records(path: Path, start_pattern: str) -> Iterator[str]:
    """Yield the decompressed text, split before each line that begins with `start_pattern`.

    The first record is the text before any such line. Line endings are normalized to newlines.
    """
    boundary = re.compile(f"\n(?={start_pattern})")
    pending = [""]
    for chunk in _iterate_chunks(path):
        offset = 0
        for match in boundary.finditer("\n" + chunk):
            yield "".join([*pending, chunk[offset : match.start()]])
            pending = []
            offset = match.start()
        pending.append(chunk[offset:])
        if len(pending) * _CHUNK > _MAX_RECORD:
            raise InputError(f"has over {_MAX_RECORD >> 20} MB of text without a new event")
    yield "".join(pending)


def read_first_chunk(path: Path) -> str:
    """Return the first chunk of the decompressed text."""
    return next(_iterate_chunks(path), "")


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open the file as UTF-8 text. xopen gets no name, so it detects compression by content."""
    with (
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as raw,
        wrap_decode_errors("compressed text"),
        xopen(raw, "rt", threads=0, encoding="utf-8-sig", errors="replace") as file,
    ):
        yield file


def _iterate_chunks(path: Path) -> Iterator[str]:
    """Yield about a million characters at a time, ending at a line boundary."""
    with open_text(path) as file:
        while chunk := file.read(_CHUNK):
            yield chunk + file.readline(_CHUNK)
