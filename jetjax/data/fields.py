"""The schema of the per-constituent fields, and their conversion to and from flat columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Field(NamedTuple):
    """An attribute of `Jets`.

    Attributes:
        columns: the column name of each component.
        is_integer: whether the dtype is int32 instead of a float.
        stored: the column names in a store, without "part_", if they differ from `columns`.
    """

    columns: tuple[str, ...]
    is_integer: bool = False
    stored: tuple[str, ...] = ()

    @property
    def component_shape(self) -> tuple[int, ...]:
        """The shape of one constituent's value."""
        return (len(self.columns),) if len(self.columns) > 1 else ()


# Append new fields at the end: the hashes of stored jets depend on this order.
FIELDS = {
    "p4": Field(("px", "py", "pz", "energy")),
    "charge": Field(("charge",)),
    "vertex": Field(("vx", "vy", "vz")),
    "pdg_id": Field(("pdg_id",), is_integer=True, stored=("pid",)),
}
OPTIONAL_FIELDS = tuple(FIELDS)[1:]


def to_columns(constituents: Any) -> dict[str, np.ndarray]:
    """Split the fields of flat `Jets` into one column per component, excluding the extras."""
    return {
        column: np.ascontiguousarray(values)
        for name, field in FIELDS.items()
        if (array := getattr(constituents, name)) is not None
        for column, values in zip(field.columns, np.atleast_2d(array.T), strict=True)
    }


def from_columns(columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Build the arguments of `Jets.from_p4`. A column that is in no field becomes an extra."""
    extras = dict(columns)
    fields = {}
    for name, field in FIELDS.items():
        if extras.keys() >= set(field.columns):
            components = [extras.pop(column) for column in field.columns]
            fields[name] = np.stack(components, axis=-1) if field.component_shape else components[0]
    return fields | {"extras": extras}
