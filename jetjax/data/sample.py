"""`Sample`: a table with one row per jet."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jetjax._runtime.progress import log
from jetjax.data import classes as class_names
from jetjax.data.checks import JetLocator
from jetjax.data.columns import (
    POOL_COLUMN,
    RESERVED_COLUMNS,
    Columns,
    PerJet,
    concatenate_column,
    format_names,
    rename_reserved_columns,
    select_jax_columns,
    to_column,
    to_event_ids,
    to_numeric_column,
)
from jetjax.data.hashing import compute_digest
from jetjax.data.jets import Jets
from jetjax.data.lazy import ChunkedFile, LazyJets
from jetjax.data.ragged import RaggedJets
from jetjax.data.signatures import SIGNATURE_SIZE, compute_signatures
from jetjax.errors import InputError, check_choice, prefix_errors

# The arguments of the constructor that are stored as attributes of the same name.
_ATTRIBUTE_NAMES = ["labels", "weights", "event_ids", "radius", "name", "origin"]
_ATTRIBUTE_NAMES += ["classes", "per_jet", "detectors"]
_SIGNATURE_BATCH_SIZE = 4000


class Sample:
    """A table with one row per jet, which holds its constituents and named per-jet columns.

    Indexing with a slice, a boolean mask or an array of row indices returns a smaller sample. The
    constituents of a store remain on disk, and are read in chunks on demand.

    Args:
        jets: jets with one batch axis.
        labels: each jet's class, as an index into `classes` or as a name; or None. Of the unnamed
            labels 0 and 1, the signal is 1.
        weights: event weights, shape (jet_count,). They may be negative, and default to 1.
        event_ids: integers, shape (jet_count,). Jets with the same id are from the same event,
            in any sample, unless their integer columns `run` or `lumi` differ. The default is a
            hash of each jet's momenta, so that a jet is in the same split in every file.
        radius: the radius parameter of the jet algorithm, if it is known.
        name: the name of the sample in messages.
        origin: human-readable metadata on how the jets were produced.
        classes: the class names. A single name without `labels` applies to every jet.
        per_jet: extra columns of numbers or strings. They retain their dtype, are stored, and are
            copied to every output table. A name that jetjax writes itself gets the prefix "input_".
        detectors: the detectors that the jets passed through, if known; "none" for truth level.

    >>> jets = Jets.from_ptetaphim([[90.0], [80.0], [70.0]], 0.0, 0.0)
    >>> Sample(jets, [0, 2, 1], classes=("qcd", "w", "top"), per_jet={"run": [7, 7, 8]})
    <Sample 'sample': 3 jets; classes qcd, w, top; columns run>
    """

    def __init__(
        self,
        jets: Jets | LazyJets,
        labels: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        event_ids: ArrayLike | None = None,
        radius: float | None = None,
        name: str = "sample",
        origin: dict[str, Any] | None = None,
        *,
        classes: Sequence[str] | None = None,
        per_jet: Mapping[str, ArrayLike] | None = None,
        detectors: Collection[str] = (),
    ) -> None:
        if isinstance(jets, Jets):
            if len(jets.batch_shape) != 1:
                raise InputError(f"p4 must have shape (jets, constituents, 4), not {jets.p4.shape}")
            per_jet = {**jets.per_jet, **(per_jet or {})}
            jets = LazyJets.from_parts([RaggedJets.from_padded(jets.cleaned()).validate()])
        if radius is not None and not 0 < radius < np.inf:
            raise InputError(f"the jet radius must be positive, not {radius}")
        self._lazy = jets
        jet_count = len(jets)
        self.labels: np.ndarray | None = None
        self.classes = class_names.validate_class_names(() if classes is None else classes)
        if labels is not None:
            labels = to_column("label", labels, jet_count)
            self.labels, self.classes = class_names.encode_labels(labels, self.classes)
        elif len(self.classes) > 1:
            raise InputError(f"there are {len(self.classes)} classes, but no labels")
        if weights is None:
            weights = np.ones(jet_count)
        self.weights = to_numeric_column("weight", weights, jet_count).astype(float, copy=False)
        if event_ids is None:
            event_ids = np.where(self.fingerprints == 0, np.arange(jet_count), self.fingerprints)
        self.event_ids = to_event_ids(event_ids, jet_count)
        per_jet = rename_reserved_columns(per_jet or {}, RESERVED_COLUMNS)
        self.per_jet = PerJet({key: to_column(key, x, jet_count) for key, x in per_jet.items()})
        self.radius = radius
        self.name = name
        self.origin = origin or {}
        self.detectors = tuple(sorted({detectors} if isinstance(detectors, str) else {*detectors}))

    @classmethod
    def from_flat(
        cls,
        constituents: Jets,
        sizes: np.ndarray,
        rows: Any = slice(None),
        place: JetLocator = "jet {}".format,
        collections: Mapping[str, tuple[Jets, np.ndarray]] | None = None,
        **arguments: Any,
    ) -> Self:
        """Construct a sample from unpadded constituents.

        Args:
            constituents: the constituents of all jets, concatenated, without a batch axis.
            sizes: the constituent count of each jet, shape (jet_count,).
            rows: the jets to select. `place` and `arguments` refer to the selected jets.
            place: a function from a selected row's index to its location in error messages.
            collections: for each further collection, a pair like (`constituents`, `sizes`).
            arguments: the other arguments of `Sample`.

        Returns:
            The sample of the selected jets.
        """
        jets = RaggedJets.from_flat(constituents, sizes, collections or {})[rows].validate(place)
        return cls(LazyJets.from_parts([jets]), **arguments)

    @classmethod
    def from_file(cls, file: ChunkedFile, **arguments: Any) -> Self:
        return cls(LazyJets.from_file(file), **arguments)

    @staticmethod
    def concatenate(samples: Sequence[Sample]) -> Sample:
        """Concatenate samples, and merge their classes by name.

        Args:
            samples: samples whose known radii are equal. Of two samples with one class each, the
                signal is the one that is not named as a background, or else the first.

        Returns:
            A sample of all jets, with the fields, collections and columns that every sample has.
        """
        if len(samples) == 1:
            return samples[0]
        name = " + ".join(dict.fromkeys(sample.name for sample in samples))
        with prefix_errors(name):
            radii = {sample.radius for sample in samples}
            known = sorted(filter(None, radii))
            if len(known) > 1:
                raise InputError(f"the jets have different radii, {known[0]} and {known[1]}")
            jets = LazyJets.concatenate([sample._lazy for sample in samples])
            names = {name for sample in samples for name in sample.collection_slots}
            if partial := sorted(names - jets.collection_slots.keys()):
                log.warning(
                    "Omitting collections that only some samples have: %s", format_names(partial)
                )
            return Sample(
                jets,
                weights=np.concatenate([sample.weights for sample in samples]),
                event_ids=concatenate_column("event_id", [sample.event_ids for sample in samples]),
                radius=radii.pop() if len(radii) == 1 else None,
                name=name,
                per_jet=_concatenate_shared_columns(samples),
                detectors=[x for sample in samples for x in sample.detectors],
                **_merge_classes(samples),
            )

    def __len__(self) -> int:
        return len(self._lazy)

    def __getitem__(self, rows: Any) -> Sample:
        rows = [rows] if np.isscalar(rows) else rows
        subset = copy.copy(self)
        vars(subset).pop("jets", None)
        if "signatures" in vars(self):
            subset.signatures = self.signatures[rows]
        subset._lazy = self._lazy[rows]
        subset.weights = self.weights[rows]
        subset.labels = None if self.labels is None else self.labels[rows]
        subset.event_ids = self.event_ids[rows]
        subset.per_jet = PerJet({name: values[rows] for name, values in self.per_jet.items()})
        return subset

    def __repr__(self) -> str:
        parts = [f"{len(self):,} jets"]
        if self.radius:
            parts[0] += f" of radius {self.radius}"
        groups = {
            "classes": self.classes,
            "collections": self.collection_slots,
            "columns": self.per_jet,
        }
        parts += [f"{key} {format_names(names, 10)}" for key, names in groups.items() if names]
        return f"<Sample {self.name!r}: {'; '.join(parts)}>"

    def replace(self, **changes: Any) -> Sample:
        """Return a copy with some arguments of the constructor replaced.

        Args:
            changes: arguments of `Sample`. Replacing `labels` also resets `classes`.

        Returns:
            The new sample. This one is unchanged.
        """
        arguments: dict[str, Any] = {key: getattr(self, key) for key in _ATTRIBUTE_NAMES}
        arguments["jets"] = self._lazy
        if "labels" in changes:
            del arguments["classes"]
        if isinstance(changes.get("jets"), Jets):
            # Its `per_jet` holds this sample's columns, possibly cast to JAX's narrower dtypes.
            changes["jets"] = replace(changes["jets"], per_jet=PerJet())
        sample = Sample(**arguments | changes)
        if "signatures" in vars(self) and "jets" not in changes:
            sample.signatures = self.signatures
        return sample

    def relabelled(self, classes: Sequence[str], places: np.ndarray) -> Sample:
        """Map each class to a new one.

        Args:
            classes: the new class names.
            places: for each old class, its index in `classes`, or -1 to remove its jets.

        Returns:
            The remaining jets, with their new labels.
        """
        labels = places[self.class_numbers]
        return self[labels >= 0].replace(labels=labels[labels >= 0], classes=classes)

    @property
    def class_numbers(self) -> np.ndarray:
        """The labels, or zeros for a sample without labels."""
        return np.zeros(len(self), np.int8) if self.labels is None else self.labels

    @cached_property
    def jets(self) -> Jets:
        """All jets, padded to the largest. To avoid padding, pass the sample to `compute`."""
        return self.padded(self.slots)

    def padded(self, slots: int) -> Jets:
        """Read all the jets, and pad them to one length.

        Args:
            slots: the padded length. A longer jet raises `InputError`.

        Returns:
            `Jets` with one batch axis. Each collection is padded to its `collection_slots`.
        """
        jets = self._lazy.read()
        if jets.sizes.max(initial=0) > slots:
            # Padding between constituents counts in `sizes`.
            jets = replace(jets.compact(copy=False), collections=jets.collections)
        if jets.sizes.max(initial=0) > slots:
            raise InputError(
                f"{self.name}: cannot pad to slots={slots}, because jet {jets.sizes.argmax()} has "
                f"{jets.sizes.max()} constituents"
            )
        return replace(jets.padded(slots), per_jet=select_jax_columns(self.per_jet))

    def flat(self, collection: str | None = None) -> tuple[Jets, np.ndarray]:
        """Read all the jets without padding.

        Args:
            collection: the name of a further collection to read instead of the constituents.

        Returns:
            The concatenated constituents, and each jet's constituent count.
        """
        if collection is None:
            jets = replace(self._lazy.read(), collections={})
        else:
            check_choice("collection", collection, self.collection_slots)
            jets = self._lazy.only([collection]).read().collections[collection]
        jets = jets.compact(copy=False)
        return jets.constituents, jets.sizes

    def in_memory(self, fields: Collection[str] | None = None) -> Sample:
        """Read the constituents into memory.

        Args:
            fields: the optional fields to read beside `p4`; by default all. "sv" selects the whole
                collection of that name, and "sv.charge" its momenta and that field.

        Returns:
            A copy of the sample that no longer reads its files.
        """
        lazy = self._lazy if fields is None else self._lazy.only(fields)
        return self.replace(jets=LazyJets.from_parts([lazy.read().compact()]))

    def only(self, fields: Collection[str]) -> Sample:
        """Return a view with only `p4` and `fields`. Other fields are never read from disk."""
        return self.replace(jets=self._lazy.only(fields))

    def iterate_slices(self, size: int) -> Iterator[Sample]:
        # An empty sample yields one empty slice, which carries the columns.
        return (self[start : start + size] for start in range(0, len(self) or 1, size))

    @property
    def sizes(self) -> np.ndarray:
        """The number of slots that each jet occupies, up to its last constituent."""
        return self._lazy.sizes

    @property
    def slots(self) -> int:
        return self._lazy.slots

    @property
    def fields(self) -> list[str]:
        """The names of the fields and extras beside `p4`, then the collections', as in "sv.p4"."""
        return self._lazy.fields

    @property
    def collection_slots(self) -> dict[str, int]:
        """The padded length of each further collection, by name. Indexing does not change it."""
        return self._lazy.collection_slots

    @property
    def collection_sizes(self) -> Columns:
        """The `sizes` of each further collection, by name."""
        return self._lazy.collection_sizes

    @property
    def chunks(self) -> np.ndarray:
        """The chunk id of each jet. Jets with the same id are read from disk together."""
        return self._lazy.chunks

    def columns(self) -> Columns:
        """Collect the per-jet columns.

        Returns:
            A dict of arrays with one entry per jet: `event_id`, `weight`, any `label`, the jet
            kinematics, and `per_jet`.
        """
        columns = {"event_id": self.event_ids, "weight": self.weights}
        if self.labels is not None:
            columns["label"] = self.labels
        return PerJet(columns | self._lazy.computed_columns | self.per_jet)

    @property
    def fingerprints(self) -> np.ndarray:
        """An int64 hash of each jet's float32 momenta, in any order; 0 for an empty jet."""
        return self._lazy.hashes[0]

    @cached_property
    def signatures(self) -> np.ndarray:
        """A few floats per jet that identify it within float32 rounding; NaN for an empty jet."""
        momenta = self.only(())
        read_order = np.argsort(self.chunks, kind="stable")  # read each chunk from disk once
        signatures = np.empty((len(self), SIGNATURE_SIZE), np.float32)
        for start in range(0, len(self), _SIGNATURE_BATCH_SIZE):
            rows = read_order[start : start + _SIGNATURE_BATCH_SIZE]
            constituents, sizes = momenta[rows].flat()
            signatures[rows] = compute_signatures(constituents.p4, sizes)
        return signatures

    def digest(self) -> str:
        """Return a short, order-dependent hash of the jets, labels, weights and event ids."""
        labels = np.empty(0) if self.labels is None else self.labels
        arrays = (*self._lazy.hashes, labels, self.weights, self.event_ids)
        return compute_digest(*(array.tobytes() for array in arrays))


def _concatenate_shared_columns(samples: Sequence[Sample]) -> Columns:
    tables = [dict(sample.per_jet) for sample in samples]
    names = dict.fromkeys(name for table in tables for name in table)
    if POOL_COLUMN in names:  # omitting it would let a pool leak between splits
        for table, sample in zip(tables, samples, strict=True):
            table.setdefault(POOL_COLUMN, np.zeros(len(sample), np.int64))
    shared = [name for name in names if all(name in table for table in tables)]
    if partial := [name for name in names if name not in shared]:
        log.warning("Omitting columns that only some samples have: %s", format_names(partial))
    return {x: concatenate_column(x, [table[x] for table in tables]) for x in shared}


def _merge_classes(samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the arguments `classes` and `labels` of the concatenated sample."""
    has_labels = any(sample.labels is not None for sample in samples)
    if not all(sample.classes for sample in samples):
        if has_labels:
            raise InputError("some of these samples have labels and some do not")
        return {}
    names, label_maps = class_names.merge_classes([sample.classes for sample in samples])
    if not has_labels and len(names) == 1:
        return {"classes": names}
    labels = [
        label_map[sample.class_numbers]
        for label_map, sample in zip(label_maps, samples, strict=True)
    ]
    return {"classes": names, "labels": np.concatenate(labels)}
