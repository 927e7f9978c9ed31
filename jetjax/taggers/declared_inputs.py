"""The options `extra_inputs` and `collections`: parsing them, and computing their values.

A fitted entry of `extra_inputs` is EXPRESSION:number:MEAN:STD or EXPRESSION:category:A:B:...
A run records such entries as its options, so it reopens without the training jets.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jetjax.data.jets import Collections, Jets
from jetjax.errors import InputError
from jetjax.expressions import Expression, parse_expression
from jetjax.features.named_columns import KINEMATICS, evaluate_expression, get_entries
from jetjax.kinematics import AnyArray, namespace
from jetjax.nets.extra_inputs import ExtraSizes, GroupSizes

OPTION_NAMES = "extra_inputs", "collections"
MAX_CATEGORY_COUNT = 1024
MAX_CATEGORY = 2**24  # exact in float32, which is the type of every ONNX input

_ENTRY = re.compile(r"(.*?):\s*(number|category)\s*((?::[^:`]*)*)", re.DOTALL)


class DeclaredInput(NamedTuple):
    """One entry of `extra_inputs`.

    Attributes:
        collection: the collection whose columns it reads, or None for the constituents.
        kind: "number" or "category"; None until it is stated or fitted.
        parameters: a number's mean and standard deviation, or the categories; empty until fitted.
    """

    expression: Expression
    collection: str | None = None
    kind: str | None = None
    parameters: tuple[float, ...] = ()

    @classmethod
    def parse(cls, entry: str, collections: Sequence[str]) -> Self:
        """Parse EXPRESSION, EXPRESSION:KIND or a fitted entry."""
        match = _ENTRY.fullmatch(entry)
        text, kind, parameters = match.groups() if match else (entry, None, "")
        expression = parse_expression(text)
        if not expression.names:
            raise InputError(f"the entry {entry!r} of `extra_inputs` reads no column")
        scopes = {name.partition(".")[0] for name in expression.names if "." in name}
        scopes &= set(collections)
        if len(scopes) > 1:
            raise InputError(
                f"the entry {entry!r} of `extra_inputs` reads the collections "
                f"{' and '.join(sorted(scopes))}, but may read only one"
            )
        values = _parse_parameters(entry, kind, parameters.split(":")[1:])
        return cls(expression, min(scopes, default=None), kind, values)

    def __str__(self) -> str:
        parts = [self.expression.text, self.kind, *map(str, self.parameters)]
        return ":".join(filter(None, parts))

    def evaluate(self, jets: Jets) -> AnyArray:
        """Return the raw values, of shape (jets, slots), which are 0 in the padding."""
        values = evaluate_expression(self.expression, jets, self.collection)
        mask = get_entries(jets, self.collection).mask
        return namespace(values, mask).where(mask, values, np.zeros((), values.dtype))

    def encode(self, values: Array, dtype: Any) -> Array:
        """Standardize a number, or return a category's index from 1, and 0 if it is unknown."""
        if self.kind == "number":
            mean, std = self.parameters
            return (values.astype(dtype) - mean) / std
        categories = np.array(self.parameters, np.float32)[None, None]
        is_equal = values.astype(np.float32)[..., None] == categories
        indices = np.arange(1, categories.size + 1, dtype=np.int32)[None, None]
        return jnp.where(is_equal, indices, 0).sum(axis=-1, dtype=jnp.int32)

    def create_non_finite_error(self, location: str = "") -> InputError:
        """Return the error for a NaN or an infinity, prefixed with `location`."""
        return InputError(
            f"{location}the input {self.expression.text!r} is not finite; in `extra_inputs`, "
            f"nan_to_num({self.expression.text}) replaces such values with 0"
        )


def _parse_parameters(entry: str, kind: str | None, texts: list[str]) -> tuple[float, ...]:
    try:
        values = tuple(map(float if kind == "number" else int, texts))
    except ValueError:
        values = (math.nan,)
    if kind == "number":
        is_valid = len(values) == 2 and math.isfinite(sum(values)) and values[1] > 0
    else:
        is_valid = len(set(values)) == len(values) <= MAX_CATEGORY_COUNT
        is_valid &= all(abs(value) < MAX_CATEGORY for value in values)
    if values and not is_valid:
        raise InputError(
            f"the entry {entry!r} of `extra_inputs` must end in :number:MEAN:STD with a positive "
            f"STD, or in :category and up to {MAX_CATEGORY_COUNT} distinct integers below 2^24"
        )
    return values


class DeclaredInputs(NamedTuple):
    """The fitted additional inputs of a tagger. It is hashable, for use as a static argument."""

    inputs: tuple[DeclaredInput, ...] = ()
    collections: tuple[str, ...] = ()
    max_lengths: tuple[int, ...] = ()

    @classmethod
    def from_options(
        cls,
        extra_inputs: Sequence[str],
        collections: Sequence[str] = (),
        lengths: Sequence[int] = (),
    ) -> Self:
        """Parse the options that `fit_inputs` returns, and any `collection_lengths`."""
        if lengths and (len(lengths) != len(collections) or min(lengths) < 1):
            raise InputError(
                f"`collection_lengths` must have a positive length for each of {list(collections)}"
                f", got {list(lengths)}"
            )
        inputs = tuple(DeclaredInput.parse(entry, collections) for entry in extra_inputs)
        unfitted = [str(x) for x in inputs if not x.parameters]
        unfitted += sorted(set(collections) - {x.collection for x in inputs})
        if unfitted:
            raise InputError(
                f"the input {unfitted[0]!r} must be fitted to the training jets; pass "
                "`extra_inputs` and `collections` to train, to build_model with a sample, or to "
                "fit_inputs"
            )
        names = tuple(sorted(set(collections)))
        limits = dict(zip(collections, lengths, strict=False))
        return cls(inputs, names, tuple(limits[name] for name in names if limits))

    def truncate_collections(self, jets: Jets) -> Jets:
        """Return cleaned jets, without the entries of each collection beyond its maximum length."""
        truncated = dict(jets.collections)
        for name, length in zip(self.collections, self.max_lengths, strict=False):
            entries = get_entries(jets, name)
            truncated[name] = entries.where(jnp.cumsum(entries.mask, axis=1) <= length)
        return replace(jets, collections=Collections(truncated)).cleaned()

    @property
    def sizes(self) -> ExtraSizes:
        """The argument `extras` of a net."""

        def count_inputs(collection: str | None) -> GroupSizes:
            categories = self._select_inputs(collection, "category")
            number_count = len(self._select_inputs(collection, "number"))
            return GroupSizes(number_count, tuple(len(x.parameters) for x in categories))

        return ExtraSizes(count_inputs(None), {x: count_inputs(x) for x in self.collections})

    def compute_group(self, jets: Jets, collection: str | None = None) -> dict[str, Array]:
        """Return any "numbers" and "categories" of the constituents, or of `collection`."""
        entries, group = get_entries(jets, collection), {}
        for kind, key in (("number", "numbers"), ("category", "categories")):
            if inputs := self._select_inputs(collection, kind):
                columns = [x.encode(x.evaluate(jets), entries.p4.dtype) for x in inputs]
                group[key] = jnp.where(entries.mask[..., None], jnp.stack(columns, axis=-1), 0)
        return group

    def compute_collections(self, jets: Jets) -> dict[str, Any]:
        """Return the entry "collections" of a net's inputs; nothing if there are none."""
        groups = {
            name: self.compute_group(jets, name) | {"mask": jets.collections[name].mask}
            for name in self.collections
        }
        return {"collections": groups} if groups else {}

    def append_collections(
        self, values: Array, jets: Jets, compute_values: Callable[[Jets], Array]
    ) -> Array:
        """Append `compute_values(collection)`, with 0 in its padding, along the slot axis."""
        parts = [
            jnp.where(entries.mask[..., None], compute_values(entries), 0)
            for entries in (jets.collections[name] for name in self.collections)
        ]
        return jnp.concatenate([values, *parts], axis=1) if parts else values

    def propagate_non_finite(self, values: Array, jets: Jets) -> Array:
        """Return `values`, with NaN in the rows of the jets that have an input that is not finite.

        A selection or a category's index would otherwise hide such an input from the score.
        """
        if not self.inputs:
            return values
        is_invalid = jnp.stack([find_non_finite(x.evaluate(jets)) for x in self.inputs]).any(axis=0)
        return jnp.where(jnp.expand_dims(is_invalid, range(1, values.ndim)), jnp.nan, values)

    def describe(self) -> str:
        """Return the text that appends these inputs to the description of a net-only export."""
        definitions = []
        for collection in (None, *self.collections):
            prefix = f"collections_{collection}_" if collection else ""
            for kind, key in (("number", "numbers"), ("category", "categories")):
                if inputs := self._select_inputs(collection, kind):
                    definitions.append(f"{prefix}{key}: {', '.join(map(str, inputs))}")
        if not definitions:
            return ""
        return (
            f"; {'; '.join(definitions)}. X:number:M:S is (X - M) / S, and X:category:A:B is 1 for "
            "A, 2 for B, and 0 for any other value. Pairs and points cover the padded particles, "
            "followed by each padded collection"
        )

    def _select_inputs(self, collection: str | None, kind: str) -> list[DeclaredInput]:
        return [x for x in self.inputs if x.collection == collection and x.kind == kind]


def find_non_finite(values: Array) -> Array:
    """Return whether each row of `values` has a NaN or an infinity."""
    return ~(abs(values.astype(np.float32)) < np.inf).all(axis=1)


def stack_kinematics(entries: Jets, jets: Jets, *names: str) -> Array:
    """Return the `KINEMATICS` of a collection's `entries` relative to `jets`, on a last axis."""
    return jnp.stack([KINEMATICS[name](entries.p4, jets) for name in names], axis=-1)
