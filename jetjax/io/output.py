"""Writers for output tables. The file's suffix selects the format."""

import io
import json
import re
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jetjax._runtime.files import check_output_is_new, open_atomically
from jetjax.data.columns import rename_reserved_columns
from jetjax.errors import InputError

# An array with one row per jet, or a pair of padded lists and their mask.
Column = np.ndarray | tuple[np.ndarray, np.ndarray]
Chunk = Mapping[str, Column]

METADATA_KEY = "jetjax"  # of the JSON that records how the columns were computed
TREE_NAME = "jets"

_FORMULA_PREFIX = re.compile(r"\s*[-=+@]|[\t\r]")
_INVALID_BRANCH_CHARACTER = re.compile(r"[][/:]")
_HDF5_CHUNK_VALUES = 2**16


def check_output(out: Path) -> None:
    """Raise `InputError` if `out` exists or has an unknown suffix. Call it before any work."""
    if out.suffix.lower() not in _WRITERS:
        raise InputError(f"{out}: its suffix must name a format: {', '.join(_WRITERS)}")
    check_output_is_new(out)


def write_table(
    out: Path, chunks: Iterable[Chunk], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a table atomically.

    Args:
        out: a new file, whose suffix selects the format.
        chunks: one or more consecutive groups of rows, all with the same columns.
        metadata: stored as JSON. CSV cannot hold it, so it goes to the file `out` + ".json".
    """
    check_output(out)
    write = _WRITERS[out.suffix.lower()]
    metadata_json = json.dumps(metadata) if metadata else ""
    with open_atomically(out) as file, ExitStack() as stack:
        if metadata_json and write is _write_csv:
            sidecar = stack.enter_context(open_atomically(out.with_name(f"{out.name}.json")))
            sidecar.write(f"{metadata_json}\n".encode())
        write(file, iter(chunks), metadata_json)


def _write_parquet(file: BinaryIO, chunks: Iterator[Chunk], metadata_json: str) -> None:
    tables = (pa.table({name: _to_arrow(x) for name, x in chunk.items()}) for chunk in chunks)
    first_table = next(tables)
    schema = first_table.schema.with_metadata(
        {METADATA_KEY: metadata_json} if metadata_json else {}
    )
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _to_arrow(column: Column) -> pa.Array:
    if isinstance(column, tuple):
        padded, mask = column
        return pa.ListArray.from_arrays(np.append(0, mask.sum(axis=1).cumsum()), padded[mask])
    if column.ndim == 1:
        return pa.array(column)
    return pa.FixedSizeListArray.from_arrays(
        _to_arrow(column.reshape(-1, *column.shape[2:])), column.shape[1]
    )


def _write_root(file: BinaryIO, chunks: Iterator[Chunk], metadata_json: str) -> None:
    """Write a TTree, which every release of ROOT can read."""
    import awkward as ak  # these two are slow to import
    import uproot

    def to_branch(column: Column) -> ak.Array:
        if isinstance(column, tuple):
            padded, mask = column
            return ak.unflatten(padded[mask], mask.sum(axis=1))
        return ak.Array(column.astype(np.float32) if column.dtype == np.float16 else column)

    def make_counter_name(name: str) -> str:
        return next(iter(rename_reserved_columns({f"n{name}": None}, first_table)))

    tables = ({name: to_branch(x) for name, x in chunk.items()} for chunk in chunks)
    first_table = next(tables)
    for name in first_table:
        if _INVALID_BRANCH_CHARACTER.search(name):
            raise InputError(f"ROOT cannot name a branch {name!r}; write Parquet, HDF5 or CSV")
    with uproot.recreate(file) as root_file:
        types = {name: branch.type.content for name, branch in first_table.items()}
        tree = root_file.mktree(TREE_NAME, types, counter_name=make_counter_name)
        for table in chain([first_table], tables):
            if len(next(iter(table.values()))):
                tree.extend(table)
        if metadata_json:
            root_file[METADATA_KEY] = metadata_json


class _DeferredErrorFile(io.FileIO):
    """A file that records the error of a failed write, for `raise_deferred_error` to raise.

    HDF5 crashes the process when it closes a file that it cannot flush, so it must see no failure.
    """

    _error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error
        return byte_count

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error


def _write_hdf5(file: BinaryIO, chunks: Iterator[Chunk], metadata_json: str) -> None:
    """Write one dataset per column."""
    import h5py  # slow to import

    def to_hdf5_array(column: Column) -> np.ndarray:
        if not isinstance(column, tuple):
            return column.astype(h5py.string_dtype()) if column.dtype.kind == "U" else column
        padded, mask = column
        lists = np.empty(len(padded), h5py.vlen_dtype(padded.dtype))
        for row in range(len(padded)):
            lists[row] = padded[row, mask[row]]
        return lists

    def append_rows(name: str, values: np.ndarray) -> None:
        row_shape = values.shape[1:]
        if name not in hdf5_file:
            rows_per_chunk = max(1, _HDF5_CHUNK_VALUES // np.prod(row_shape, dtype=int))
            hdf5_file.create_dataset(
                name,
                (0, *row_shape),
                values.dtype,
                maxshape=(None, *row_shape),
                chunks=(rows_per_chunk, *row_shape),
                compression="gzip",
            )
        dataset = hdf5_file[name]
        start = len(dataset)
        dataset.resize(start + len(values), axis=0)
        if len(values):
            dataset.write_direct(np.ascontiguousarray(values), dest_sel=np.s_[start:])

    with _DeferredErrorFile(file.fileno(), "r+", closefd=False) as sink:
        try:
            with h5py.File(sink, "w", track_order=True) as hdf5_file:
                if metadata_json:
                    hdf5_file.attrs[METADATA_KEY] = metadata_json
                for name, column in chain.from_iterable(chunk.items() for chunk in chunks):
                    append_rows(name, to_hdf5_array(column))
                    sink.raise_deferred_error()
        finally:
            sink.raise_deferred_error()  # it is the cause of any other error from HDF5


def _write_csv(file: BinaryIO, chunks: Iterator[Chunk], _: str) -> None:
    for index, chunk in enumerate(chunks):
        names, arrays = zip(*_flatten_csv_columns(chunk), strict=True)
        options = pyarrow.csv.WriteOptions(include_header=index == 0)
        pyarrow.csv.write_csv(pa.table(arrays, list(map(_escape_formula, names))), file, options)
    file.flush()  # on a full disk, fail before the metadata file is committed


def _flatten_csv_columns(chunk: Chunk) -> Iterator[tuple[str, Any]]:
    """Yield 1D columns with their names: one per index of the trailing axes, such as image_0_1."""
    for name, column in chunk.items():
        if isinstance(column, tuple):
            raise InputError(f"CSV cannot hold the lists of {name}; write Parquet, ROOT or HDF5")
        for index in np.ndindex(column.shape[1:]):
            cells = column[:, *index]
            if cells.dtype.kind == "U":
                cells = pa.array(map(_escape_formula, cells.tolist()), pa.string())
            yield "_".join([name, *map(str, index)]), cells


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


_WRITERS: dict[str, Callable[[BinaryIO, Iterator[Chunk], str], None]] = {
    ".parquet": _write_parquet,
    ".pq": _write_parquet,
    ".root": _write_root,
    ".h5": _write_hdf5,
    ".hdf5": _write_hdf5,
    ".csv": _write_csv,
}
