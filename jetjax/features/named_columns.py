"""The names that an expression can read from `Jets`, on the host or under `jit`.

A name is a kinematic variable, a field, an extra or a per-jet column, in that order of precedence.
The prefixes "p4.", "extras." and "per_jet." select one kind, and "sv." the collection of that name.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter

from jetjax import kinematics
from jetjax.data.columns import format_names
from jetjax.data.fields import FIELDS, OPTIONAL_FIELDS
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.expressions import Expression
from jetjax.features.jetclass import FORMULAS
from jetjax.kinematics import AnyArray

JETCLASS_PREFIX = "jetclass."

_FIELD_COLUMNS = {column: name for name in OPTIONAL_FIELDS for column in FIELDS[name].columns}


def _compute_deta(p4: AnyArray, jets: Jets) -> AnyArray:
    return kinematics.eta(p4) - jets.eta[:, None]


def _compute_dphi(p4: AnyArray, jets: Jets) -> AnyArray:
    return kinematics.delta_phi(kinematics.phi(p4), jets.phi[:, None])


# Functions of the four-momenta of the constituents or of a collection, and of their jets.
KINEMATICS: dict[str, Callable[[AnyArray, Jets], AnyArray]] = {
    "px": lambda p4, _: p4[..., 0],
    "py": lambda p4, _: p4[..., 1],
    "pz": lambda p4, _: p4[..., 2],
    "energy": lambda p4, _: p4[..., 3],
    "pt": lambda p4, _: kinematics.pt(p4),
    "eta": lambda p4, _: kinematics.eta(p4),
    "phi": lambda p4, _: kinematics.phi(p4),
    "rapidity": lambda p4, _: kinematics.rapidity(p4),
    "mass": lambda p4, _: kinematics.mass(p4),
    "pt_fraction": lambda p4, jets: kinematics.safe_divide(kinematics.pt(p4), jets.pt[:, None]),
    "deta": _compute_deta,
    "dphi": _compute_dphi,
    "delta_r": lambda p4, jets: kinematics.safe_sqrt(
        _compute_deta(p4, jets) ** 2 + _compute_dphi(p4, jets) ** 2
    ),
}
_JET_KINEMATICS: dict[str, Callable[[Jets], AnyArray]] = {
    **{f"jet_{name}": attrgetter(name) for name in ("pt", "eta", "phi", "rapidity", "mass")},
    "jet_energy": lambda jets: jets.total_p4[:, 3],
}


def get_entries(jets: Jets, collection: str | None) -> Jets:
    """Return the collection of that name, or for None the constituents."""
    return jets if collection is None else jets.collections[collection]


def list_field_columns(jets: Jets) -> list[str]:
    """Return the name of each component of the optional fields that `jets` have."""
    return [column for column, name in _FIELD_COLUMNS.items() if getattr(jets, name) is not None]


def evaluate_expression(
    expression: Expression, jets: Jets, collection: str | None = None
) -> AnyArray:
    """Evaluate `expression` for each constituent, or for each entry of `collection`.

    Args:
        expression: reads per-jet values, and the columns of the constituents or of `collection`.
        jets: jets with one batch axis, and 0 in the padding.
        collection: the name of one of `jets.collections`.

    Returns:
        An array of shape (jets, slots), whose values in the padding are arbitrary.
    """
    mask = get_entries(jets, collection).mask
    columns = {}
    for name in expression.names:
        readers = find_readers(name, jets, collection)
        if not readers:
            raise _create_missing_error(expression, name, jets, collection)
        columns[name] = next(iter(readers.values()))()
    xp = kinematics.namespace(mask, *columns.values())

    def broadcast(values: AnyArray) -> AnyArray:
        return xp.broadcast_to(values[:, None] if values.ndim == 1 else values, mask.shape)

    values = expression.evaluate(columns, lambda x: xp.where(mask, broadcast(x), 0).sum(axis=1))
    if values.shape not in (mask.shape, mask.shape[:1]):
        raise InputError(
            f"the input {expression.text!r} must have shape {mask.shape} or {mask.shape[:1]}, "
            f"got {values.shape}"
        )
    return broadcast(values)


def find_readers(
    name: str, jets: Jets, collection: str | None
) -> dict[str, Callable[[], AnyArray]]:
    """Return a reader for each column that `name` may refer to, by its unambiguous name."""
    key = name.removeprefix(JETCLASS_PREFIX)
    if key != name and key in FORMULAS and collection is None:
        return {name: partial(FORMULAS[key], jets)}
    entries = get_entries(jets, collection)
    prefix = f"{collection}." if collection else ""
    groups: dict[str, dict[str, Callable[[], AnyArray]]] = {
        "p4.": {key: partial(x, entries.p4, jets) for key, x in KINEMATICS.items()},
        "fields.": {key: partial(_read_field, entries, key) for key in list_field_columns(entries)},
        "extras.": {key: partial(entries.extras.__getitem__, key) for key in entries.extras},
    }
    jet_groups: dict[str, dict[str, Callable[[], AnyArray]]] = {
        "p4.": {key: partial(x, jets) for key, x in _JET_KINEMATICS.items()},
        "per_jet.": {key: partial(jets.per_jet.__getitem__, key) for key in jets.per_jet},
    }
    return {
        f"{scope}{kind}{key}": reader
        for scope, kinds in ((prefix, groups), ("", jet_groups))
        for kind, readers in kinds.items()
        for key, reader in readers.items()
        if name in (f"{scope}{key}", f"{scope}{kind}{key}")
    }


def _read_field(jets: Jets, column: str) -> AnyArray:
    name = _FIELD_COLUMNS[column]
    values = getattr(jets, name)
    return values[..., FIELDS[name].columns.index(column)] if values.ndim > 2 else values


def _create_missing_error(
    expression: Expression, name: str, jets: Jets, collection: str | None
) -> InputError:
    entries = get_entries(jets, collection)
    prefix = f"{collection}." if collection else ""
    stored = [prefix + x for x in (*list_field_columns(entries), *entries.extras)]
    message = f"the input {expression.text!r} reads {name}, which these jets lack"
    scope = name.partition(".")[0]
    if scope in jets.collections and scope != collection:
        return InputError(f"the input {expression.text!r} requires {scope} in `collections`")
    if collection and find_readers(name, jets, None):
        return InputError(
            f"the input {expression.text!r} of the collection {collection} reads {name}, which is "
            "a column of the constituents"
        )
    return InputError(
        f"{message}; they have {format_names([*stored, *jets.per_jet])}, and the kinematics "
        f"{', '.join([*(prefix + x for x in KINEMATICS), *_JET_KINEMATICS])}"
    )
