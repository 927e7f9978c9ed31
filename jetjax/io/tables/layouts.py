"""The mapping from a table's columns to fields: from a dataset config, or of a public dataset.

Column names match in any letter case, and an exact match has priority.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import awkward as ak

from jetjax.data.classes import ClassNames, Names, get_default_names
from jetjax.data.coordinates import (
    COORDINATES,
    find_name,
    resolve_columns,
    select_attributes,
    select_coordinates,
)
from jetjax.data.fields import FIELDS
from jetjax.errors import InputError, prefix_errors
from jetjax.io.labels import parse_stated_classes
from jetjax.io.sources import ReadOptions
from jetjax.io.tables.table_columns import (
    Column,
    Table,
    create_wide_column,
    match_numbered_names,
    read_columns,
    resolve_column,
    resolve_expression,
    summarize_names,
)

JET_FIELDS = ("label", "weight", "event_id")

_JETCLASS_MARKERS = ("part_deta", "part_dphi", "jet_sdmass", "jet_tau4")
_JETCLASS_2_CLASSES = tuple(map(str, range(188)))
_TOP_TAGGING_COLUMNS = {"energy": "E_*", "px": "PX_*", "py": "PY_*", "pz": "PZ_*"}
_TOP_TAGGING_MARKERS = ("is_signal_new", "ttv", "truthE", "E_199")
_OLYMPICS_COLUMN_COUNT = 2100  # 700 x (pT, eta, phi)


class Layout(NamedTuple):
    """How to read a table.

    Attributes:
        columns: the table's column for each field.
        has_events: whether a row holds the particles of an event, instead of jets.
        one_hot: columns of 0 or 1, one for each of the `classes`.
        collections: the `columns` of each further collection.
    """

    name: str
    columns: dict[str, Column]
    radius: float | None = None
    has_events: bool = False
    classes: Names = ()
    one_hot: tuple[Column, ...] = ()
    collections: Mapping[str, dict[str, Column]] = {}

    def select_constituent_columns(self, depth: int) -> dict[str, Column]:
        """Return the columns that have the constituents' `depth`, or a constant attribute."""
        attributes = {"mass", *select_attributes(self.columns)}
        return {
            field: column
            for field, column in self.columns.items()
            if field not in JET_FIELDS
            and (column.depth == depth or (field in attributes and not column.names))
        }


def detect_layout(table: Table, options: ReadOptions) -> Layout:
    """Return the layout that `options.columns` states, or a known layout with those overrides."""
    entries = dict(options.columns)
    flag_entries = entries.pop("label") if isinstance(entries.get("label"), tuple) else ()
    stated = _resolve_entries(table, entries)
    if options.weight is not None:
        stated["weight"] = resolve_column(table, str(options.weight))
    layout: Layout | None
    default_fields: tuple[str, ...] = JET_FIELDS
    if select_coordinates(stated) or any(x.lower() in (*COORDINATES, "e", "m") for x in stated):
        layout = Layout("as described", {})
        default_fields = ("event_id",)
    else:
        detectors = (_detect_part_lists, _detect_top_tagging, _detect_olympics, _detect_p4_array)
        layout = next(filter(None, (detect(table) for detect in detectors)), None)
    if layout is None:
        raise InputError(
            "is in a layout that jetjax does not know; map its columns to the constituents' "
            f"fields in a TOML dataset config (it has {summarize_names(table.shapes)})"
        )
    defaults = _find_columns(table, {x: x for x in default_fields if x not in stated})
    layout = layout._replace(
        columns=resolve_columns(layout.columns | defaults | stated),
        has_events=options.rows == "events" if options.rows else layout.has_events,
        collections={
            name: _resolve_collection(table, name, x) for name, x in options.collections.items()
        },
    )
    layout = _resolve_one_hot(table, layout, tuple(flag_entries), bool(options.group_by))
    if not options.classes:
        return layout
    classes = parse_stated_classes(options.classes)
    if layout.one_hot and len(options.classes) != len(layout.one_hot):
        raise InputError(
            f"`classes` has {len(options.classes)} names, but the label has "
            f"{len(layout.one_hot)} columns"
        )
    if not layout.one_hot and "label" not in layout.columns and len(classes) > 1:
        raise InputError("`classes` has several names, but `columns` has no label")
    if layout.one_hot:  # the order of the flags does not select the signal
        classes = ClassNames.infer(classes)
    return layout._replace(classes=classes)


def _resolve_one_hot(
    table: Table, layout: Layout, flag_entries: tuple[str, ...], is_grouped: bool
) -> Layout:
    """Replace a label that is a list of entries, a vector, or absent beside flags named label_*."""
    columns = dict(layout.columns)
    label = columns.pop("label", None)
    depth = max(columns[name].depth for name in select_coordinates(columns))
    names: Names
    if flag_entries:
        flags = [resolve_expression(table, entry) for entry in flag_entries]
        # Commas would separate class names in `signal`.
        names = ClassNames.infer([x.removeprefix("label_").replace(",", "") for x in flag_entries])
    elif label is None:
        prefixed = _strip_prefix(table, "label_")
        if len(prefixed) < 2:  # a single flag is not a one-hot encoding
            return layout
        flags = [resolve_column(table, name) for name in prefixed.values()]
        names = ClassNames.infer(list(prefixed))
    elif (
        label.depth == depth > 0
        and not label.expression
        and (count := _count_flags(table, label, is_grouped))
    ):
        flags = [label.select_index(..., index) for index in range(count)]
        names = get_default_names(count)
    else:
        return layout if label.text.lower() == "jet_label" else layout._replace(classes=())
    return layout._replace(columns=columns, classes=names, one_hot=tuple(flags))


def _count_flags(table: Table, label: Column, is_grouped: bool) -> int:
    """Return the length of a one-hot label's lists, or 0 if they do not have one length above 1."""
    if label.shape[-1]:
        return label.shape[-1] if label.shape[-1] > 1 else 0
    # A list of grouped rows repeats the jet's label.
    first_chunk = None if is_grouped else next(read_columns(table, [label]), None)
    if first_chunk is None:
        return 0
    lengths = set(ak.ravel(ak.num(first_chunk[label], axis=-1)).tolist())
    return lengths.pop() if len(lengths) == 1 and min(lengths) > 1 else 0


def _resolve_entries(table: Table, entries: Mapping[str, Any]) -> dict[str, Column]:
    for field, entry in entries.items():
        intended = field.lower().removesuffix("s")
        if intended in (*JET_FIELDS, "mask") and field != intended:
            raise InputError(f"`columns` has the key {field!r}; name it {intended!r}")
        if not isinstance(entry, str):
            raise InputError(f"`columns` has a list for {field!r}; only the label may be a list")
    # Under its standard name, a stated attribute overrides any spelling in a known layout.
    standard_names = {name: key for key, name in select_attributes(entries).items()}
    columns = {standard_names.get(k, k): resolve_expression(table, x) for k, x in entries.items()}
    if "p" in columns and not select_coordinates(columns):
        for angle, formula in {"theta": "({}) * sin({})", "eta": "({}) / cosh({})"}.items():
            if angle in columns and "p" in columns:
                text = formula.format(columns.pop("p").text, columns[angle].text)
                columns["pt"] = resolve_expression(table, text)
    return columns


def _resolve_collection(table: Table, name: str, entries: dict[str, str]) -> dict[str, Column]:
    with prefix_errors(f"collections.{name}"):
        return resolve_columns(_resolve_entries(table, entries))


def _find_columns(table: Table, entries: dict[str, str]) -> dict[str, Column]:
    """Resolve those entries that the table has."""
    return {
        field: resolve_column(table, entry)
        for field, entry in entries.items()
        if match_numbered_names(table.shapes, entry) or find_name(table.shapes, entry)
    }


def _strip_prefix(table: Table, prefix: str) -> dict[str, str]:
    """Return the names that start with `prefix`, keyed by their remainder."""
    return {x[len(prefix) :]: x for x in table.shapes if x.lower().startswith(prefix)}


def _detect_part_lists(table: Table) -> Layout | None:
    """Detect lists named part_px and so on, as in JetClass and in a store."""
    entries = _strip_prefix(table, "part_")
    list_fields = [field for field, name in entries.items() if table.shapes[name][1:]]
    if not select_coordinates(list_fields):
        return None
    columns = _find_columns(table, entries | {"label": "jet_label"})
    if not all(find_name(table.shapes, name) for name in _JETCLASS_MARKERS):
        return Layout("with part_* lists", columns)
    if "label" in columns:
        return Layout("as in JetClass-II", columns, radius=0.8, classes=_JETCLASS_2_CLASSES)
    return Layout("as in JetClass", columns, radius=0.8)


def _detect_top_tagging(table: Table) -> Layout | None:
    """Detect the top-tagging reference set, Zenodo 2603256."""
    columns = _find_columns(table, _TOP_TAGGING_COLUMNS)
    if len(columns) < len(_TOP_TAGGING_COLUMNS):
        return None
    columns |= _find_columns(table, {"label": "is_signal_new"})
    if not any(find_name(table.shapes, name) for name in _TOP_TAGGING_MARKERS):
        return Layout("with columns E_0, PX_0 and so on", columns)
    return Layout("as in the top-tagging set", columns, radius=0.8)


def _detect_olympics(table: Table) -> Layout | None:
    """Detect the LHC Olympics 2020 set: numbered columns, with an optional label as the last."""
    names = match_numbered_names(table.shapes, "*")
    if len(names) - _OLYMPICS_COLUMN_COUNT not in (0, 1) or int(names[-1]) != len(names) - 1:
        return None
    columns = {
        field: create_wide_column(table, names[offset:_OLYMPICS_COLUMN_COUNT:3])
        for offset, field in enumerate(("pt", "eta", "phi"))
    }
    columns |= _find_columns(table, {"label": str(_OLYMPICS_COLUMN_COUNT)})
    return Layout("as in the LHC Olympics", columns, has_events=True)


def _detect_p4_array(table: Table) -> Layout | None:
    """Detect an `.npy` file of shape (jets, constituents, 4) or (jets, 4, constituents)."""
    shape = table.shapes.get("array", ())
    if table.format != "npy" or len(shape) != 3 or 4 not in shape[1:]:
        return None
    columns = {
        field: resolve_column(
            table, "array", (..., index) if shape[2] == 4 else (slice(None), index)
        )
        for index, field in enumerate(FIELDS["p4"].columns)
    }
    return Layout("with px, py, pz and E", columns)
