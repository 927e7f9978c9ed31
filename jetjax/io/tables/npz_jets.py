"""Padded jets in an `.npz` file: jetjax's own layout, and that of the quark/gluon set."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jetjax.data.checks import check_unit, locate_jet_errors
from jetjax.data.classes import Names, validate_class_names
from jetjax.data.columns import (
    LABEL_NAME_PATTERN,
    WEIGHT_NAME_PATTERN,
    format_names,
    rename_reserved_columns,
)
from jetjax.data.coordinates import get_gev_per_unit
from jetjax.data.fields import FIELDS, OPTIONAL_FIELDS
from jetjax.data.jets import Jets
from jetjax.data.particles import get_charges
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io import labels
from jetjax.io.sources import JetChunk, JetSource, ReadOptions
from jetjax.io.tables.extra_columns import ExtraColumns, describe_unread, find_extra_columns
from jetjax.io.tables.npz import NpzTable
from jetjax.io.tables.table_columns import Arrays, Shape

_CONSTITUENT_KEYS = ("p4", "mask", *OPTIONAL_FIELDS)
_JET_KEYS = {"label": "labels", "weight": "weights", "event_id": "event_ids"}  # to `Sample`'s
_KEYS = (*_CONSTITUENT_KEYS, *_JET_KEYS, "radius", "classes")
# Lowercase misspellings of the optional arrays. Ignoring one would silently give a wrong result.
_INTENDED_KEYS = {f"{key}s": key for key in _KEYS} | {key: key for key in _KEYS}
_RESERVED_NAMES = {name for field in FIELDS.values() for name in (*field.columns, *field.stored)}
_QUARK_GLUON_RADIUS = 0.4

# Builds a chunk's sample from its arrays by key, its constituent extras and its per-jet columns.
_SampleBuilder = Callable[[Arrays, Arrays, Arrays], Sample]


def create_source(table: NpzTable, options: ReadOptions) -> JetSource:
    """Return the jets of an `.npz` file that is read without `columns`."""
    options.reject_options(
        "tree", "padding", "rows", "jets", "particles", layout="npz without `columns`"
    )
    if "p4" not in table.names and {"X", "y"} <= {*table.names}:
        return _create_quark_gluon_source(table, options)
    for name in table.names:
        intended = _INTENDED_KEYS.get(name.lower(), name)
        if intended not in table.names:
            raise InputError(f"has an array {name!r}; name it {intended!r}")
    if "p4" not in table.names:
        raise InputError(
            f"has no array 'p4' (it has {format_names(table.names)}); "
            "name its arrays in a dataset config"
        )
    array_names = {key: key for key in (*_CONSTITUENT_KEYS, *_JET_KEYS) if key in table.names}
    if options.weight is not None:
        array_names["weight"] = str(options.weight)
    _check_shapes(table, array_names)
    extra_columns = _find_extra_arrays(table, options, array_names)
    classes: Names = ()
    if options.classes:
        classes = labels.parse_stated_classes(options.classes)
    elif "classes" in table.names:
        classes = validate_class_names(table.read_array("classes").ravel().tolist())
    infers_classes = not classes and "label" in array_names
    if infers_classes:
        classes = _infer_classes(table, "label")
    radius = _read_radius(table)
    scale = get_gev_per_unit(options.unit)

    def build_sample(arrays: Arrays, extras: Arrays, per_jet: Arrays) -> Sample:
        p4 = arrays["p4"] if arrays["p4"].shape[2] == 4 else arrays["p4"].swapaxes(1, 2).copy()
        p4 = p4 if scale == 1 else p4 * scale
        fields = {key: arrays[key] for key in _CONSTITUENT_KEYS[1:] if key in arrays}
        arguments = {name: arrays[key] for key, name in _JET_KEYS.items() if key in arrays}
        if infers_classes:
            arguments["labels"] = labels.convert_labels(np.ravel(arguments["labels"]), classes)
        elif options.classes and "labels" in arguments:
            stored_labels = np.ravel(arguments["labels"])
            arguments["labels"] = labels.apply_stated_classes(stored_labels, options.classes)
        jets = Jets.unchecked(p4, extras=extras, **fields)
        sample = Sample(jets, radius=radius, classes=classes, per_jet=per_jet, **arguments)
        if options.unit is None:
            check_unit(np.reshape(jets.p4, (-1, 4)), np.full(len(p4), jets.slots))
        return sample

    metadata = {
        "layout": "npz",
        "weight": array_names.get("weight", "none"),
        "unit": options.unit or "GeV",
        **describe_unread(extra_columns.unread),
    }
    chunks = _iterate_chunks(table, array_names, extra_columns, build_sample)
    return JetSource(metadata, chunks, classes)


def _get_padded_shape(p4_shape: Shape) -> Shape:
    """Return (jets, constituents), for (jets, constituents, 4) or (jets, 4, constituents)."""
    return p4_shape[:2] if p4_shape[2] == 4 else p4_shape[::2]


def _check_shapes(table: NpzTable, array_names: dict[str, str]) -> None:
    shapes = {}
    for key, name in array_names.items():
        if name not in table.names:
            raise InputError(f"has no array {name!r}; it has {format_names(table.names)}")
        shapes[key] = table.shapes.get(name) or table.read_array(name).shape
    if len(shapes["p4"]) != 3 or 4 not in shapes["p4"][1:]:
        raise InputError(f"p4 must have shape (jets, constituents, 4), not {shapes['p4']}")
    shapes["p4"] = (*_get_padded_shape(shapes["p4"]), 4)
    for key, shape in shapes.items():
        component_shape = FIELDS[key].component_shape if key in FIELDS else ()
        expected = shapes["p4"][:1] if key in _JET_KEYS else (*shapes["p4"][:2], *component_shape)
        if shape != expected and not (key in _JET_KEYS and shape == (*expected, 1)):
            raise InputError(f"{key} must have shape {expected}, not {shape}")
        if key != "label" and array_names[key] in table.text_names:
            raise InputError(f"{key} must hold numbers, not text")


def _find_extra_arrays(
    table: NpzTable, options: ReadOptions, array_names: dict[str, str]
) -> ExtraColumns:
    """Group the remaining arrays by shape. Per-constituent strings are not read."""
    used_names = {*array_names.values(), "radius", "classes"}
    shape = _get_padded_shape(table.shapes[array_names["p4"]])
    extras = find_extra_columns(table, options, used_names, shape, array_names)
    numeric = [name for name in extras.per_constituent if name not in table.text_names]
    strings = [name for name in extras.per_constituent if name in table.text_names]
    return ExtraColumns(extras.per_jet, numeric, extras.unread + strings)


def _infer_classes(table: NpzTable, name: str) -> Names:
    return labels.infer_classes(arrays[name].ravel() for arrays in table.iterate_chunks([name]))


def _read_radius(table: NpzTable) -> float | None:
    radii = np.unique(table.read_array("radius")) if "radius" in table.names else np.zeros(0)
    if len(radii) > 1:
        raise InputError(f"radius must be one number, but ranges from {radii[0]} to {radii[-1]}")
    if "radius" in table.text_names:
        raise InputError("radius must be a number, not text")
    return round(float(radii[0]), 6) if len(radii) else None


def _create_quark_gluon_source(table: NpzTable, options: ReadOptions) -> JetSource:
    """Read Zenodo 3164691: the pT, rapidity, azimuth and PDG code of massless particles."""
    layout = "the quark/gluon set"
    options.reject_options("unit", "weight", "classes", layout=layout)
    mismatch = f"has X and y, but is not in the layout of {layout}"
    hint = 'name its components in a dataset config, as in pt = "X[2]"'
    shape = table.shapes.get("X", ())
    if shape[2:] != (4,) or table.shapes.get("y") not in (shape[:1], (shape[0], 1)):
        raise InputError(f"{mismatch}, whose X has shape (jets, particles, 4); {hint}")
    array_names = {"p4": "X", "label": "y"}
    extra_columns = _find_extra_arrays(table, options, array_names)
    classes = _infer_classes(table, "y")

    def build_sample(arrays: Arrays, extras: Arrays, per_jet: Arrays) -> Sample:
        pt, rapidity, phi, codes = np.moveaxis(arrays["p4"], -1, 0)
        # No final-state particle has a PDG code below the electron's, 11.
        if (codes != np.rint(codes)).any() or (pt < 0).any() or (abs(codes[pt > 0]) < 11).any():
            raise InputError(f"{mismatch}, whose X holds pT, rapidity, phi and a PDG code; {hint}")
        pdg_id = codes.astype(np.int32)
        fields: dict[str, Any] = {"pdg_id": pdg_id, "charge": get_charges(pdg_id), "extras": extras}
        with np.errstate(over="ignore", invalid="ignore"):  # `Sample` reports non-finite values
            jets = Jets.from_ptetaphim(pt, rapidity, phi, unit=options.unit, **fields)
        return Sample(
            jets,
            labels=labels.convert_labels(arrays["label"].ravel(), classes),
            classes=classes,
            radius=_QUARK_GLUON_RADIUS,
            per_jet=per_jet,
        ).in_memory()

    metadata = {"layout": layout, "weight": "none", "unit": "GeV"}
    metadata |= describe_unread(extra_columns.unread)
    chunks = _iterate_chunks(table, array_names, extra_columns, build_sample)
    return JetSource(metadata, chunks, classes)


def _read_scalar_columns(table: NpzTable) -> Arrays:
    """Read the scalars that are named like a label or a weight, such as is_signal=1."""
    return {
        name: table.read_array(name)
        for name in table.names
        if name not in (*table.shapes, *table.pickled_names, *_KEYS)
        and (LABEL_NAME_PATTERN.fullmatch(name) or WEIGHT_NAME_PATTERN.fullmatch(name))
    }


def _iterate_chunks(
    table: NpzTable,
    array_names: dict[str, str],
    extra_columns: ExtraColumns,
    build_sample: _SampleBuilder,
) -> Iterator[JetChunk]:
    names = [*array_names.values(), *extra_columns.per_constituent]
    names += [name for column in extra_columns.per_jet.values() for name in column.names]
    scalars = _read_scalar_columns(table)
    start = 0

    def locate_jet(index: int) -> str:
        return f"jet {start + index}"

    for chunk in table.iterate_chunks(list(dict.fromkeys(names))):
        arrays = {key: chunk[name] for key, name in array_names.items()}
        jet_count = len(arrays["p4"])
        extras = rename_reserved_columns(
            {x: chunk[x] for x in extra_columns.per_constituent}, _RESERVED_NAMES
        )
        per_jet = {name: x.extract_values(chunk) for name, x in extra_columns.per_jet.items()}
        per_jet |= {name: np.full(jet_count, value) for name, value in scalars.items()}
        with locate_jet_errors(locate_jet):
            sample = build_sample(arrays, extras, per_jet)
        yield JetChunk(sample, Counter())
        start += jet_count
