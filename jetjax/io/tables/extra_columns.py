"""The columns of a table that neither its layout nor a dataset config names."""

from collections.abc import Collection
from typing import NamedTuple

from jetjax.data.columns import LABEL_NAME_PATTERN, WEIGHT_NAME_PATTERN
from jetjax.errors import InputError
from jetjax.io.sources import ReadOptions
from jetjax.io.tables.table_columns import Column, Shape, Table, resolve_column, summarize_names

_MAX_COMPONENTS = 32  # of a per-jet vector, which is split into one column per component


class ExtraColumns(NamedTuple):
    """The extra columns that `keep` selects, grouped by shape.

    Attributes:
        per_jet: those that may have one value per jet or per row.
        per_constituent: those with the constituents' shape.
        unread: all others.
    """

    per_jet: dict[str, Column]
    per_constituent: list[str]
    unread: list[str]


def find_extra_columns(
    table: Table,
    options: ReadOptions,
    used_names: Collection[str],
    constituent_shape: Shape,
    field_names: Collection[str],
) -> ExtraColumns:
    """Group the columns outside `used_names`, which provide `field_names`, by their shape."""
    extras = ExtraColumns({}, [], [])
    for name in options.select_columns([*table.shapes, *table.pickled_names]):
        if name in used_names:
            continue
        shape = table.shapes.get(name, (None,))
        component_count = shape[-1] or 0
        if shape == constituent_shape:
            extras.per_constituent.append(name)
        elif shape[0] != constituent_shape[0] or len(shape) > len(constituent_shape):
            extras.unread.append(name)
        elif len(shape) < len(constituent_shape) or shape[1:] == (1,):
            extras.per_jet[name] = resolve_column(table, name)
        elif 0 < component_count <= _MAX_COMPONENTS:
            for index in range(component_count):
                extras.per_jet[f"{name}_{index}"] = resolve_column(table, name, (..., index))
        else:
            extras.unread.append(name)
    _check_unread_columns(table, extras.unread, constituent_shape[0], field_names)
    return extras


def describe_unread(names: Collection[str]) -> dict[str, str]:
    """Return the entry of a source's metadata that lists its unread columns, if there are any."""
    return {"unread": summarize_names(names)} if names else {}


def _check_unread_columns(
    table: Table, names: list[str], row_count: int | None, field_names: Collection[str]
) -> None:
    """Reject an unread column named like a label or a weight, which training could not detect."""
    for name in names:
        shape = table.shapes.get(name)
        is_label = "label" not in field_names and LABEL_NAME_PATTERN.fullmatch(name)
        is_weight = "weight" not in field_names and WEIGHT_NAME_PATTERN.fullmatch(name)
        # A list of weights holds systematic variations, and another row count is not per jet.
        is_one_hot = shape and shape[0] == row_count and None not in shape
        if (is_label and is_one_hot) or ((is_label or is_weight) and not shape):
            cause = f"has shape {shape}" if shape else "holds pickled Python objects"
            raise InputError(
                f"{name!r} looks like a {'label' if is_label else 'weight'}, but {cause}; save it "
                "as one number or string per jet, or name only other columns with `keep`"
            )
