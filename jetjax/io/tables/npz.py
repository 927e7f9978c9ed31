"""NumPy's `.npz` and `.npy` files as tables, read in chunks."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from jetjax.errors import InputError
from jetjax.io.formats import wrap_decode_errors
from jetjax.io.tables.table_columns import Arrays, Shape, split_rows


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype
    data_offset: int


@contextmanager
def open_table(path: Path) -> Iterator[NpzTable]:
    """Open the arrays of an `.npz` file as a table."""
    with ExitStack() as stack:
        with wrap_decode_errors(".npz"):
            table = NpzTable(stack.enter_context(zipfile.ZipFile(path)))
        yield table


class NpzTable:
    """An `.npz` archive. Object arrays are pickles, and are never read.

    Attributes:
        names: all arrays, including scalars, which `shapes` omits.
        text_names: the arrays of strings.
    """

    format = "npz"

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.names = [x.removesuffix(".npy") for x in archive.namelist() if x.endswith(".npy")]
        if archive.namelist() and not self.names:
            raise InputError("is a zip archive or a workbook; unpack it, or save its sheet as CSV")
        self._headers = {}
        for name in self.names:
            with archive.open(f"{name}.npy") as file:
                self._headers[name] = _read_header(file)
        self.text_names = {name for name, x in self._headers.items() if x.dtype.kind in "SU"}
        self.pickled_names = [name for name, x in self._headers.items() if x.dtype.hasobject]
        self.shapes: dict[str, Shape] = {
            name: header.shape
            for name, header in self._headers.items()
            if header.shape and header.dtype.kind in "biufSU"
        }

    def read_array(self, name: str) -> np.ndarray:
        """Read one whole array."""
        shape, is_fortran_order, dtype, _ = self._headers[name]
        if dtype.kind not in "biufSU":
            raise InputError(f"{name} must hold numbers or strings, but has dtype {dtype}")
        with self._open_data(name) as file:
            values = _read_values(file, dtype, prod(shape))
        return values.reshape(shape, order="F" if is_fortran_order else "C")

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        row_slices = list(split_rows([self.shapes[name] for name in names]))
        for arrays in zip(*(self._iterate_rows(name, row_slices) for name in names), strict=True):
            yield dict(zip(names, arrays, strict=True))

    def _iterate_rows(self, name: str, row_slices: list[slice]) -> Iterator[np.ndarray]:
        header = self._headers[name]
        if header.is_fortran_order:  # rows are not contiguous
            array = self.read_array(name)
            yield from (array[rows] for rows in row_slices)
            return
        with self._open_data(name) as file:
            for rows in row_slices:
                shape = (rows.stop - rows.start, *header.shape[1:])
                yield _read_values(file, header.dtype, prod(shape)).reshape(shape)

    @contextmanager
    def _open_data(self, name: str) -> Iterator[IO[bytes]]:
        with wrap_decode_errors(".npz"), self._archive.open(f"{name}.npy") as file:
            file.read(self._headers[name].data_offset)
            yield file


class NpyTable:
    """A `.npy` file: the column "array", or "array.FIELD" for each field of a structured array."""

    format = "npy"

    def __init__(self, path: Path) -> None:
        with wrap_decode_errors(".npy"):
            with path.open("rb") as file:
                if _read_header(file).dtype.hasobject:
                    raise InputError("holds pickled Python objects, which jetjax never loads")
            array = np.load(path, mmap_mode="r")
        fields = {f"array.{name}": array[name] for name in array.dtype.names or ()}
        self._columns = {
            name: values
            for name, values in (fields or {"array": array}).items()
            if values.shape and values.dtype.kind in "biufSU"
        }
        self.shapes: dict[str, Shape] = {name: x.shape for name, x in self._columns.items()}
        self.pickled_names: list[str] = []

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        for rows in split_rows([self.shapes[name] for name in names]):
            yield {name: _copy_as_native(self._columns[name][rows]) for name in names}


def _read_header(file: IO[bytes]) -> _Header:
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    return _Header(*read_header(file), file.tell())


def _read_values(file: IO[bytes], dtype: np.dtype, count: int) -> np.ndarray:
    return _copy_as_native(np.frombuffer(file.read(count * dtype.itemsize), dtype, count))


def _copy_as_native(values: np.ndarray) -> np.ndarray:
    """Return a copy in native byte order, with bytes decoded as strings."""
    dtype = str if values.dtype.kind == "S" else values.dtype.newbyteorder("=")
    return values.astype(dtype, order="C", subok=False)
