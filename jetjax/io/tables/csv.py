"""CSV files as tables, in the dialects that programs and spreadsheets write."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jetjax.errors import InputError
from jetjax.io import text
from jetjax.io.tables.table_columns import Arrays, Shape

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 30
_BLOCK_CHARACTERS = 2**23
_TYPES = (pa.int64(), pa.uint64(), pa.float64(), pa.bool_(), pa.string())  # in order of inference
_NULL_VALUES = ["", "NA", "<NA>", "N/A", "#N/A", "null", "NULL", "nan", "NaN"]
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|inf)", re.IGNORECASE)
_SUMMARY_ROW = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


class Header(NamedTuple):
    """The column names, the delimiter, and the 1-based number of the header's line."""

    names: list[str]
    delimiter: str
    line_number: int


def find_header(path: Path) -> Header | None:
    """Return the first line with over half of its cells filled, or None if the file is not CSV."""
    lines = text.read_first_chunk(path).split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    rows = {x: [_split_line(line, x) for line in lines] for x in _DELIMITERS}
    widths = {x: _count_columns(rows[x]) for x in _DELIMITERS}
    # With decimal commas, data lines also split at commas, but the header does not.
    delimiter = max(_DELIMITERS, key=lambda x: (widths[x] > 2 and x != ",", widths[x]))
    if widths[delimiter] <= 2:
        return None
    for number, cells in enumerate(rows[delimiter], start=1):
        # NumPy writes its header as the last comment line.
        is_comment = number < len(lines) and all(
            line.startswith("#") for line in lines[number - 1 : number + 1]
        )
        if sum(map(bool, cells)) > widths[delimiter] / 2 and not is_comment:
            first_name = cells[0].lstrip("# ") or "index"  # pandas leaves its index unnamed
            return Header([first_name, *cells[1:]], delimiter, number)
    return None


def _count_columns(rows: list[list[str]]) -> int:
    """Return the width of the second longest row, or 0 if the longest exceeds it by more than 1."""
    *_, second_longest, longest = sorted([0, *map(len, rows)])
    return second_longest if longest - second_longest <= 1 else 0


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


class CsvTable:
    """A CSV file. The constructor reads all of it, since any row may widen a column's type."""

    format = "CSV"

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._header = header
        self.pickled_names: list[str] = []
        names = [name for name in header.names if name]
        if any(re.fullmatch(r"-?\d*[.,]\d+(e.*)?", name) for name in names):
            raise InputError(f"line {header.line_number} holds numbers, but must name the columns")
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(f"has {count} columns named {name!r}")
        self._type_indices = dict.fromkeys(names, 0)
        self._nullable_names: set[str] = set()
        row_count = 0
        block = last_row_label = ""
        for block in self._read_blocks():
            columns = self._parse_block(block, names)
            if not row_count:
                _check_first_row(columns)
            row_count += len(columns[names[0]])
            last_row_label = columns[names[0]][-1].as_py() or ""
            for name, cells in columns.items():
                if cells.null_count:
                    self._nullable_names.add(name)
                while self._cast_cells(name, cells) is None:
                    self._type_indices[name] += 1
        if _SUMMARY_ROW.fullmatch(last_row_label):
            raise InputError(
                f"ends with a row {last_row_label!r}, which would count as a jet; remove it"
            )
        ends_in_quote = block.endswith('"') and block.count('"') % 2 == 0
        if block and not block.endswith("\n") and not ends_in_quote and header.names[-1]:
            self._check_last_cell(names[-1])
        self.shapes: dict[str, Shape] = dict.fromkeys(names, (row_count,))

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        for block in self._read_blocks():
            columns = self._parse_block(block, names)
            arrays = {name: self._cast_cells(name, cells) for name, cells in columns.items()}
            for name, values in arrays.items():
                if values is None:
                    raise InputError(f"the column {name} holds both numbers and true or false")
            yield arrays

    def _check_last_cell(self, name: str) -> None:
        """Reject a last cell without a newline, unless its column shows that it is complete.

        It is complete if another cell has the same format, and none has a longer form of it.
        """
        formats = Counter[str]()
        cells: list[str] = []
        for block in self._read_blocks():
            cells = self._parse_block(block, [name])[name].fill_null("").to_pylist()
            formats.update(map(_get_cell_format, cells))
        last_format = _get_cell_format(cells[-1])
        if formats[last_format] == 1 or sum(x.startswith(last_format) for x in formats) > 1:
            raise InputError(
                f"has no final newline, so its last cell, {name} = {cells[-1]!r}, may be "
                "truncated; if that value is complete, end the file with a newline"
            )

    def _cast_cells(self, name: str, cells: pa.Array) -> np.ndarray | None:
        """Return the cells in the column's current type, or None if they do not parse as it."""
        arrow_type = _TYPES[self._type_indices[name]]
        if arrow_type == pa.string() or (arrow_type == pa.bool_() and name in self._nullable_names):
            return cells.fill_null("").to_numpy(zero_copy_only=False).astype(str)
        if arrow_type == pa.float64() and self._header.delimiter != ",":
            cells = pc.replace_substring(cells, ",", ".")
        try:
            values = cells.cast(arrow_type)
        except pa.ArrowInvalid:
            return None
        if pa.types.is_integer(arrow_type) and name in self._nullable_names:
            is_missing = values.is_null().to_numpy(zero_copy_only=False)
            return np.ma.array(values.fill_null(0).to_numpy(), mask=is_missing)
        return values.to_numpy(zero_copy_only=False)

    def _read_blocks(self) -> Iterator[str]:
        """Yield the non-empty rows as text, in blocks of about `_BLOCK_CHARACTERS`."""
        lines: list[str] = []
        size = quote_count = 0
        with text.open_text(self._path) as file:
            for line in islice(file, self._header.line_number, None):
                if not line.strip(f"{self._header.delimiter} \n"):
                    continue
                lines.append(line)
                size += len(line)
                quote_count += line.count('"')
                # A quoted cell may contain a newline.
                if size >= _BLOCK_CHARACTERS and quote_count % 2 == 0:
                    yield "".join(lines)
                    lines = []
                    size = 0
        if lines:
            yield "".join(lines)

    def _parse_block(self, block: str, names: list[str]) -> dict[str, pa.Array]:
        """Return the cells of these columns as strings, with null for a missing value."""
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block.encode()),
                pyarrow.csv.ReadOptions(column_names=self._header.names, block_size=2**30),
                pyarrow.csv.ParseOptions(delimiter=self._header.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=names,
                    strings_can_be_null=True,
                    null_values=[*_NULL_VALUES, *(f" {x}" for x in _NULL_VALUES)],  # after ", "
                ),
            )
        except pa.ArrowInvalid as error:
            raise InputError(f"is truncated or malformed: {str(error)[:120]}") from error
        return {name: pc.utf8_trim_whitespace(table[name].combine_chunks()) for name in names}


def _check_first_row(columns: dict[str, pa.Array]) -> None:
    """Reject a second header row, such as one of units: mostly text, above a row of numbers."""
    pairs = {name: cells[:2].to_pylist() for name, cells in columns.items() if len(cells) > 1}
    filled = {name: pair for name, pair in pairs.items() if all(pair)}
    names = [
        name
        for name, (first, second) in filled.items()
        if _NUMBER.fullmatch(second) and not _NUMBER.fullmatch(first)
    ]
    if len(names) > max(1, len(filled) / 2):
        raise InputError(
            f"the row below the header holds text, such as {names[0]} = {filled[names[0]][0]!r}; "
            "remove it, and if it gives units, state `unit` in a dataset config or `jetjax.load`"
        )


def _get_cell_format(cell: str) -> str:
    """Return the cell without its sign and with each digit as 0.

    The integer part of a decimal is padded to 30 digits, so that any integer is a prefix of it.
    """
    unsigned = re.sub(r"\d", "0", cell.lstrip("+-"))
    return re.sub(r"^0*(?=[.,])", "0" * 30, unsigned)
