"""Parquet files as tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa
import pyarrow.parquet as pq

from jetjax.io.formats import wrap_decode_errors
from jetjax.io.tables.nested_types import FieldPath, extract_leaf, iterate_leaves
from jetjax.io.tables.table_columns import Arrays, Shape, Table, split_rows


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """Open a Parquet file as a table."""
    with path.open("rb") as raw:
        with wrap_decode_errors("Parquet"):
            # Without `buffer_size`, each column of a row group would be read into memory at once.
            file = pq.ParquetFile(raw, buffer_size=2**16, pre_buffer=False)
        yield _ParquetTable(file)


class _ParquetTable:
    format = "Parquet"

    def __init__(self, file: pq.ParquetFile) -> None:
        self._file = file
        self._leaves: dict[str, tuple[str, FieldPath]] = {}
        self.shapes: dict[str, Shape] = {}
        self.pickled_names: list[str] = []
        empty_table = file.schema_arrow.empty_table()
        for column_name, column in zip(empty_table.column_names, empty_table.columns, strict=True):
            for path, shape in _list_leaves(column):
                name = ".".join([column_name, *path])
                self.shapes[name] = (file.metadata.num_rows, *shape)
                self._leaves[name] = column_name, path

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        leaves = {name: self._leaves[name] for name in names}
        column_names = list(dict.fromkeys(column_name for column_name, _ in leaves.values()))
        first_rows = next(split_rows([self.shapes[name] for name in names]), None)
        if first_rows is None:
            return
        with wrap_decode_errors("Parquet"):
            for batch in self._file.iter_batches(first_rows.stop, columns=column_names):
                yield {name: _convert_leaf(batch[x], path) for name, (x, path) in leaves.items()}


def _is_number(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)


def _list_leaves(column: pa.ChunkedArray) -> list[tuple[FieldPath, Shape]]:
    if _is_number(column.type):
        return [((), ())]
    try:
        array_type = ak.from_arrow(column.combine_chunks()).type.content
    except TypeError, ValueError, NotImplementedError:  # such as a decimal or a map
        return []
    return list(iterate_leaves(array_type))


def _convert_leaf(column: pa.Array, path: FieldPath) -> Any:
    # A wide table has thousands of numeric columns, and Awkward's overhead per column is large.
    # Arrow would convert integers with nulls to floats, though.
    if pa.types.is_floating(column.type) or (_is_number(column.type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return extract_leaf(ak.from_arrow(column), path)
