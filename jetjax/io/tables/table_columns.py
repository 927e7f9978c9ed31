"""The interface that every table format implements, and references to a table's columns."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from jetjax.data.columns import format_names
from jetjax.data.coordinates import find_name
from jetjax.data.missing_values import fill_missing
from jetjax.errors import InputError
from jetjax.expressions import Expression, parse_expression, quote_name

# The row count, and then the length of each inner axis, or None for a variable length.
Shape = tuple[int | None, ...]
# NumPy arrays for regular columns, and Awkward arrays for the others. A 1-D column with missing
# values may be a masked array.
Arrays = dict[str, Any]

VALUES_PER_CHUNK = 2**22  # approximately
_ASSUMED_LIST_LENGTH = 100


class Table(Protocol):
    """An open table.

    Attributes:
        format: the format's name in messages.
        shapes: the shape of each numeric or string column. A record's field is "record.field".
        pickled_names: the columns of Python objects, which are never read.
    """

    format: str
    shapes: dict[str, Shape]
    pickled_names: list[str]

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        """Yield these columns for consecutive ranges of rows."""


def split_rows(shapes: Collection[Shape]) -> Iterator[slice]:
    """Yield slices of rows in which columns of these shapes have about `VALUES_PER_CHUNK`."""
    row_count = next(iter(shapes))[0] or 0
    row_size = sum(prod(x or _ASSUMED_LIST_LENGTH for x in shape[1:]) for shape in shapes)
    step = max(1, VALUES_PER_CHUNK // row_size)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


class Column(NamedTuple):
    """The data that one entry of a dataset config's `columns` refers to.

    Attributes:
        text: an expression for this column, for messages.
        names: the table's columns that are read; if `is_wide`, one per constituent.
        selections: NumPy indices, which are applied in order.
        expression: if set, the values are computed from `operands`, one for each of its references.
    """

    text: str
    names: tuple[str, ...]
    shape: Shape
    is_wide: bool = False
    selections: tuple[tuple[Any, ...], ...] = ()
    expression: Expression | None = None
    operands: tuple[Column, ...] = ()

    @property
    def depth(self) -> int:
        """0 for one value per row, 1 for one list per row, and so on."""
        return len(self.shape) - 1

    @property
    def sources(self) -> tuple[Column, ...]:
        """The stored columns from which `evaluate` computes this one."""
        return self.operands if self.expression else (self,)

    def select_index(self, *indices: Any) -> Column:
        """Return this stored column with a NumPy index that retains the row axis."""
        index_text = ", ".join(map(_format_index, indices)).removeprefix("..., ")
        text = f"{self.text}[{index_text}]"
        shape = _index_shape(text, self.shape, indices)
        return self._replace(text=text, shape=shape, selections=(*self.selections, indices))

    def extract_values(self, arrays: Arrays) -> Any:
        """Return this stored column's values from a chunk of its table."""
        if self.is_wide:
            for name in self.names:
                check_numeric(name, arrays[name])
            values = np.stack([fill_missing(arrays[name]) for name in self.names], axis=-1)
        else:
            values = arrays[self.names[0]]
        try:
            for indices in self.selections:
                values = values[indices]
        except IndexError as error:
            raise InputError(f"a list of {self.names[0]} is too short for {self.text}") from error
        return values

    def evaluate(
        self,
        sources: Sequence[np.ndarray],
        length: int,
        sum_constituents: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Return this column's `length` values, given as many for each of `sources`."""
        if self.expression is None:
            return sources[0]
        for column, values in zip(self.operands, sources, strict=True):
            check_numeric(column.text, values)
        operands = dict(zip(self.expression.references, sources, strict=True))
        values = self.expression.evaluate_references(operands, sum_constituents)
        return values if np.ndim(values) else np.full(length, values)


def _format_index(index: Any) -> str:
    if not isinstance(index, slice):
        return "..." if index is ... else str(index)
    bounds = ["" if x is None else str(x) for x in (index.start, index.stop, index.step)]
    return ":".join(bounds if index.step else bounds[:2])


def _index_shape(text: str, shape: Shape, indices: tuple[Any, ...]) -> Shape:
    """Return the shape after indexing. `text` is the indexed column, for messages."""
    split = indices.index(...) if ... in indices else len(indices)
    leading, trailing = indices[:split], indices[split + 1 :]
    omitted_count = len(shape) - len(leading) - len(trailing)
    if omitted_count < (0 if leading else 1):
        raise InputError(f"has no column {text!r}: too many indices for the shape {shape}")
    result: list[int | None] = []
    for index, length in zip(
        (*leading, *[slice(None)] * omitted_count, *trailing), shape, strict=True
    ):
        if isinstance(index, slice):
            result.append(length and len(range(length)[index]))
            if length and not result[-1]:
                raise InputError(f"{text} is empty: that axis has length {length}")
        elif length is not None and not -length <= index < length:
            raise InputError(f"has no column {text!r}: that axis has length {length}")
    return tuple(result)


def create_wide_column(table: Table, names: Collection[str]) -> Column:
    """Return the column that stacks `names` along a new constituent axis."""
    first = next(iter(names))
    text = quote_name(re.sub(r"\d+(?=\D*$)", "*", first))
    return Column(text, tuple(names), (*table.shapes[first], len(names)), is_wide=True)


def _find_column(table: Table, entry: str) -> Column | None:
    """Find a name, a name with `*` for the constituent's number, or a record's field alone."""
    shapes = table.shapes
    if name := find_name(shapes, entry) or find_name(shapes, entry.replace("/", ".")):
        return Column(quote_name(name), (name,), shapes[name])
    if names := match_numbered_names(shapes, entry):
        return create_wide_column(table, names)
    names = [name for name in shapes if name.endswith(f".{entry}")]
    return _find_column(table, names[0]) if len(names) == 1 else None


def resolve_column(table: Table, entry: str, indices: tuple[Any, ...] = ()) -> Column:
    """Resolve a stored column, whose NumPy index is `indices` or an `[index]` that ends `entry`."""
    column = _find_column(table, entry)
    match = re.fullmatch(r"(.+)\[(\d{1,9})\]", entry)
    if column is None and match and not indices:
        column, indices = _find_column(table, match[1]), (..., int(match[2]))
    if column is None:
        if fields := [name for name in table.shapes if name.startswith(f"{entry}.")]:
            raise InputError(
                f"{entry!r} holds records; name one of its fields: {format_names(fields)}"
            )
        raise InputError(f"has no column {entry!r}; it has {summarize_names(table.shapes)}")
    if indices:
        return column.select_index(*indices)
    if column.shape[1:] == (1,) and not column.is_wide:
        return column.select_index(..., 0)._replace(text=column.text)
    return column


def resolve_expression(table: Table, entry: str) -> Column:
    """Resolve an entry of a dataset config: a stored column if there is one, else an expression."""
    if any(_find_column(table, x) for x in (entry, re.sub(r"\[\d{1,9}\]$", "", entry))):
        return resolve_column(table, entry)
    missing = f"has no column {entry!r} (it has {summarize_names(table.shapes)})"
    if entry.strip().isdigit() and any(name.isdigit() for name in table.shapes):
        raise InputError(f"{missing}; for a constant, write +{entry}")
    try:
        expression = parse_expression(entry)
    except InputError as error:
        raise InputError(
            f"{error}; the table {missing if len(entry) < 80 else 'has no such column'}"
        ) from None
    operands = tuple(resolve_column(table, *reference) for reference in expression.references)
    if operands and not expression.root.operands:
        return operands[0]
    names = tuple(name for operand in operands for name in operand.names)
    shape = max((operand.shape for operand in operands), key=len, default=(None,))
    return Column(expression.text, names, shape, expression=expression, operands=operands)


def read_columns(table: Table, columns: Collection[Column]) -> Iterator[dict[Column, Any]]:
    """Yield the values of all `sources` of `columns`, for each chunk of rows."""
    sources = list(dict.fromkeys(source for column in columns for source in column.sources))
    first = sources[0]
    for source in sources:
        if source.shape[0] != first.shape[0]:
            raise InputError(
                f"{first.names[0]} has {first.shape[0]} rows, "
                f"but {source.names[0]} has {source.shape[0]}"
            )
    names = list(dict.fromkeys(name for source in sources for name in source.names))
    for arrays in table.iterate_chunks(names):
        yield {source: source.extract_values(arrays) for source in sources}


def match_numbered_names(names: Collection[str], pattern: str) -> list[str]:
    """Return the names that have a number at the pattern's `*`, sorted by that number.

    For each number, a name in the pattern's own letter case has priority over any other.
    """
    if pattern.count("*") != 1:
        return []
    regex = re.compile(r"(\d+)".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
    matches = filter(None, map(regex.fullmatch, names))
    numbers = sorted(dict.fromkeys(match[1] for match in matches), key=int)
    return [name for number in numbers if (name := find_name(names, pattern.replace("*", number)))]


def summarize_names(names: Collection[str]) -> str:
    """List the names for a message, with `*` for the number in a group of five or more."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\d+(?=\D*$)", "*", name), []).append(name)
    summary = []
    for pattern, group in groups.items():
        summary += [pattern] if len(group) >= 5 else group
    return format_names(summary)


def check_numeric(name: str, values: np.ndarray) -> None:
    """Reject a column of strings, and quote its first cell that is not a number."""
    if values.dtype.kind == "U":
        number = re.compile(r"([-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?)?", re.IGNORECASE | re.ASCII)
        cells = fill_missing(values).tolist()
        example = next((cell for cell in cells if not number.fullmatch(cell)), "text")
        raise InputError(f"{name} must hold numbers, not {example!r}")
