"""Selection of one weight from an event's weight vector."""

import re
from functools import lru_cache

from jetjax.data.columns import format_names
from jetjax.errors import InputError

# Names of the nominal weight, by decreasing priority. MadGraph writes the last one once per merging
# scale.
_NOMINAL_PATTERNS = ("weight", "default", "nominal", "baseline", "0", "", r"weight_merging=[\d.]+")


@lru_cache(maxsize=16)
def find_weight_index(names: tuple[str, ...], weight_count: int, requested: str | None) -> int:
    """Return the index of the `requested` weight (a name or an index), or of the nominal one."""
    choices = f"an index from 0 to {weight_count - 1}"
    if names:
        choices += f", or one of {format_names(names, 12)}"
    if requested is not None:
        if requested in names:
            return names.index(requested)
        if requested.isdecimal() and int(requested) < weight_count:
            return int(requested)
        hint = f"; pass {choices}" if weight_count else ""
        raise InputError(f"has no weight {requested!r}{hint}")
    for pattern in _NOMINAL_PATTERNS:
        indices = [i for i, name in enumerate(names) if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len(indices) == 1:
            return indices[0]
    raise InputError(
        f"has {weight_count} weights, and none is marked as nominal; pass `weight` with {choices}"
    )
