"""Further collections of a jet, such as its secondary vertices: their names and validation.

A field of a collection has a qualified name, such as "sv.p4" or "sv.charge", so one list of names
selects the fields of the constituents and of every collection.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
from jax.tree_util import DictKey

from jetjax.data.checks import JetError
from jetjax.data.columns import format_names
from jetjax.data.fields import OPTIONAL_FIELDS
from jetjax.errors import InputError

# The field that holds the constituents, in an Awkward record that also has collections.
CONSTITUENTS_FIELD = "constituents"


class Collections(dict[str, Any]):
    """Collections by name. A missing key raises an `InputError` that lists the available ones."""

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(f"these jets have no collection {name!r}; they have {format_names(self)}")


jax.tree_util.register_pytree_with_keys(
    Collections,
    lambda node: ([(DictKey(name), node[name]) for name in sorted(node)], tuple(sorted(node))),
    lambda names, values: Collections(zip(names, values, strict=True)),
    lambda node: ([node[name] for name in sorted(node)], tuple(sorted(node))),
)


def qualify_fields(collections: Mapping[str, Any]) -> list[str]:
    """Return the qualified names of the momenta and the `fields` of each collection."""
    return [f"{name}.{x}" for name, value in collections.items() for x in ("p4", *value.fields)]


def select_collections(collections: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Apply `only` to each collection that `fields` names, whole ("sv") or in part ("sv.p4")."""
    selected = {}
    for name, collection in collections.items():
        prefix = f"{name}."
        if name in fields:
            selected[name] = collection
        elif names := [x.removeprefix(prefix) for x in fields if x.startswith(prefix)]:
            selected[name] = collection.only(names)
    return selected


def list_used_fields(is_used: Any) -> list[str]:
    """Return the names of the fields that are true in `is_used`, a `Jets` of booleans."""
    fields = [name for name in OPTIONAL_FIELDS if getattr(is_used, name)]
    fields += [name for name, flag in is_used.extras.items() if flag]
    for name, flags in is_used.collections.items():
        if any(jax.tree.leaves(flags)):
            fields += [f"{name}.{x}" for x in ("p4", *list_used_fields(flags))]
    return fields


def check_collection(name: str, entries: Any, parent: Any) -> None:
    """Raise `InputError` unless `entries` can be the collection `name` of the `Jets` `parent`."""
    if not isinstance(name, str) or not name.isidentifier() or name == CONSTITUENTS_FIELD:
        raise InputError(
            f"a collection's name must be an identifier other than {CONSTITUENTS_FIELD!r}, "
            f"not {name!r}"
        )
    if not isinstance(entries, type(parent)):
        raise InputError(
            f"collection {name!r} must be Jets, not {type(entries).__name__}; use Jets.from_p4"
        )
    if entries.batch_shape != parent.batch_shape:
        raise InputError(
            f"collection {name!r} must have the jets' batch shape {parent.batch_shape}, "
            f"not {entries.batch_shape}"
        )
    if nested := [*entries.collections, *entries.per_jet]:
        raise InputError(
            f"collection {name!r} cannot have collections or per-jet columns of its own, but has "
            f"{format_names(nested)}; pass them to the jets instead"
        )
    if clashes := [x for x in parent.extras if x.partition(".")[0] == name]:
        raise InputError(f"the extra {clashes[0]!r} is named like collection {name!r}; rename one")


@contextmanager
def locate_collection_errors(name: str) -> Iterator[None]:
    """Add the collection's `name` to the location of any `InputError` raised in the block."""
    try:
        yield
    except JetError as error:
        detail = f", collection {name!r}{error.detail}"
        raise JetError(error.jet_index, detail, error.location) from error.__cause__
    except InputError as error:
        raise InputError(f"collection {name!r}: {error}") from error.__cause__


def split_awkward_collections(array: Any) -> tuple[Any, dict[str, Any]]:
    """Split Awkward records {"constituents": [...], "sv": [...]} into constituents and collections.

    Each field that holds one list of records per jet is a collection. An array without the field
    "constituents" is returned unchanged, with no collections.
    """
    if CONSTITUENTS_FIELD not in array.fields or not array[CONSTITUENTS_FIELD].fields:
        return array, {}
    fields = {name: array[name] for name in array.fields}
    constituents = fields.pop(CONSTITUENTS_FIELD)
    return constituents, {
        name: lists
        for name, lists in fields.items()
        if getattr(lists, "fields", None) and getattr(lists, "ndim", 0) == constituents.ndim
    }
