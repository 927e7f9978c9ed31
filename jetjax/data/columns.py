"""Per-jet columns: their reserved names, validation and concatenation."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from numpy.typing import ArrayLike

from jetjax.data.checks import JetError
from jetjax.errors import InputError

# The columns that every sample computes from its constituents.
COMPUTED_COLUMNS = ("jet_pt", "jet_eta", "jet_phi", "jet_energy", "jet_mass", "jet_nparticles")
RESERVED_COLUMNS = ("event_id", "weight", "label", *COMPUTED_COLUMNS)
# Jets with the same nonzero value share pile-up collisions. It is the id of the pool's first event.
POOL_COLUMN = "pileup_pool"
# Common names of label and weight columns. Ignoring such a column would be a silent error.
LABEL_NAME_PATTERN = re.compile(
    r"y|y_\w+|\w*labels?|label_\w+|targets?|truth|class(es)?|(is_?)?(sig|signal|bkg|background)"
    r"(_new)?|is_?(top|qcd|quark|gluon|higgs|w|z)",
    re.IGNORECASE,
)
WEIGHT_NAME_PATTERN = re.compile(r"w|wt|\w*(wgt|weight)\w*", re.IGNORECASE)

Columns = dict[str, np.ndarray]


class PerJet(dict[str, Any]):
    """Columns by name. A missing key raises an `InputError` that lists the available ones."""

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(f"these jets have no column {name!r}; they have {format_names(self)}")


jax.tree_util.register_pytree_node(
    PerJet,
    lambda columns: ([columns[name] for name in sorted(columns)], tuple(sorted(columns))),
    lambda names, values: PerJet(zip(names, values, strict=True)),
)


def format_names(names: Collection[str], max_count: int = 20) -> str:
    """Join the first `max_count` names with commas, for a message."""
    text = ", ".join(list(names)[:max_count])
    return f"{text}, ..." if len(names) > max_count else text or "none"


def to_column(name: str, values: ArrayLike, length: int) -> np.ndarray:
    """Convert `values` to numbers or strings of shape (length,), preserving a numeric dtype."""
    column = np.asarray(values)
    if column.shape not in ((length,), (length, 1)):
        raise InputError(f"{name} must have shape ({length},), not {column.shape}")
    if column.dtype.kind == "S":
        column = np.char.decode(column, errors="replace")
    if column.dtype.kind == "O" and all(isinstance(x, str) for x in column.flat):
        column = column.astype(str)
    if column.dtype.kind not in "biufU":
        raise InputError(f"{name} must hold numbers or text, not {column.dtype}")
    return column.reshape(-1).astype(column.dtype.newbyteorder("="), copy=False)


def to_numeric_column(name: str, values: ArrayLike, length: int) -> np.ndarray:
    """Convert `values` to finite numbers of shape (length,), preserving their dtype."""
    column = to_column(name, values, length)
    if column.dtype.kind == "U":
        raise InputError(f"{name} must hold numbers, not text")
    invalid_rows = np.flatnonzero(~np.isfinite(column))
    if len(invalid_rows):
        raise JetError(invalid_rows[0], f": {name} is not finite")
    return column


def to_event_ids(values: ArrayLike, length: int) -> np.ndarray:
    """Convert `values` exactly to int64, or to uint64 if any is 2^63 or more."""
    column = to_numeric_column("event_id", values, length)
    if column.dtype.kind == "f":
        is_inexact = (column % 1 != 0) | (abs(column) > _get_max_exact_integer(column.dtype))
        if is_inexact.any():
            row = is_inexact.argmax()
            raise JetError(
                row,
                f": event_id is {column[row]}, which is not an exact integer in "
                f"{column.dtype}; use an integer dtype",
            )
    elif int(column.max(initial=0)) >= 2**63:
        return column
    return column.astype(np.int64, copy=False)


def rename_reserved_columns(
    columns: Mapping[str, Any], reserved: Collection[str]
) -> dict[str, Any]:
    """Prefix "input_" to each name that is in `reserved`, as often as makes the name unique."""

    def find_unique_name(name: str) -> str:
        new_name = name
        while new_name in reserved or (new_name != name and new_name in columns):
            new_name = f"input_{new_name}"
        return new_name

    return {find_unique_name(name): values for name, values in columns.items()}


def concatenate_column(name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the parts of a column. No integer is rounded or wrapped."""
    kinds = {part.dtype.kind for part in parts}
    if "U" in kinds and len(kinds) > 1:
        raise InputError(f"the column {name} holds text for some jets, and numbers for others")
    dtype = np.result_type(*parts)
    integer_parts = [part for part in parts if part.dtype.kind in "iu"]
    if dtype.kind != "f" or not integer_parts:
        return np.concatenate(parts)
    minimum = min(int(part.min(initial=0)) for part in integer_parts)
    maximum = max(int(part.max(initial=0)) for part in integer_parts)
    if "f" in kinds:
        is_exact = max(-minimum, maximum) <= _get_max_exact_integer(dtype)
    else:  # NumPy would promote a mix of int64 and uint64 to float64
        dtype = np.dtype(np.int64 if minimum < 0 else np.uint64)
        is_exact = maximum <= np.iinfo(dtype).max
    if not is_exact:
        dtypes = " and ".join(sorted({str(part.dtype) for part in parts}))
        raise InputError(
            f"the column {name} mixes {dtypes}, and {dtype} cannot represent its integers from "
            f"{minimum} to {maximum} exactly"
        )
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def select_jax_columns(columns: Mapping[str, np.ndarray]) -> PerJet:
    """Select the columns that JAX can represent: no strings, and no integers that would wrap."""

    def is_representable(values: np.ndarray) -> bool:
        if values.dtype.kind not in "iu":
            return values.dtype.kind != "U"
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
        return limits.min <= values.min(initial=0) and values.max(initial=0) <= limits.max

    return PerJet({name: values for name, values in columns.items() if is_representable(values)})


def _get_max_exact_integer(float_dtype: np.dtype) -> int:
    return 2 ** (np.finfo(float_dtype).nmant + 1)
