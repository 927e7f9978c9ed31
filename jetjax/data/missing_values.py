"""The representation of missing values (null, None, an empty cell) in NumPy arrays."""

from typing import Any

import numpy as np

_MAX_EXACT_INTEGER = 2**24  # in float32, which features receive


def has_large_integers(values: np.ndarray) -> bool:
    """Return whether an unmasked value is an integer that float32 may round."""
    if values.dtype.kind not in "iu":
        return False
    integers = np.ma.filled(values, 0)
    return max(-int(integers.min(initial=0)), int(integers.max(initial=0))) > _MAX_EXACT_INTEGER


def fill_missing(values: np.ndarray, keep_integers: bool = False) -> np.ndarray:
    """Convert a masked array to a plain one, with NaN for a missing number and "" for a string.

    With `keep_integers`, identifiers stay exact instead: a missing uint64 becomes 2^64 - 1, and
    any other missing integer becomes -2^63.
    """
    if not isinstance(values, np.ma.MaskedArray):
        return values
    fill_value: Any = "" if values.dtype.kind in "SU" else np.nan
    if keep_integers:
        fill_value = np.uint64(2**64 - 1) if values.dtype == np.uint64 else np.int64(-(2**63))
    return np.where(np.ma.getmask(values), fill_value, np.ma.getdata(values))
