"""`Jets`, the padded pytree that is the input of every feature and tagger."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jetjax import kinematics
from jetjax._compile import CachedJit
from jetjax.data import checks
from jetjax.data.columns import PerJet
from jetjax.data.coordinates import build_jet_fields, get_gev_per_unit
from jetjax.data.fields import FIELDS, OPTIONAL_FIELDS, to_columns
from jetjax.data.jet_collections import (
    CONSTITUENTS_FIELD,
    Collections,
    check_collection,
    locate_collection_errors,
    qualify_fields,
    split_awkward_collections,
)
from jetjax.errors import InputError, check_choice
from jetjax.kinematics import AnyArray, Scalars, namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Jets:
    """Jets of any batch shape, each padded to the same number of slots.

    A slot is a position on the constituent axis, and holds a constituent or padding. Construct
    jets with `from_p4` or `from_ptetaphim`, which set every field to 0 in the padding. NumPy input
    remains on the host until a feature uses it. Indexing applies to the batch axes.

    Attributes:
        p4: (px, py, pz, E) of each constituent, in GeV.
        mask: true for constituents, false for padding.
        charge: electric charge, in units of the elementary charge.
        vertex: (x, y, z) of the production vertex, in mm.
        pdg_id: particle type, in the PDG's numbering.
        extras: additional per-constituent arrays, by name.
        per_jet: per-jet arrays, by name. For the jets of a `Sample`, these are its numeric
            columns, except integers that overflow JAX's integer type.
        collections: further lists of each jet, such as secondary vertices or tracks, by name. Each
            is a `Jets` with the same batch shape, and its own slots, fields and extras.
        buckets: static pairs of (jet_count, length), by increasing length, which `iterate_batches`
            sets. With the jets sorted by the index of their last constituent, the first
            `jet_count` fit in the first `length` slots, and so on. Indexing resets it.
    """

    p4: Float[AnyArray, "*batch slots 4"]
    mask: Bool[AnyArray, "*batch slots"]
    charge: Float[AnyArray, "*batch slots"] | None = None
    vertex: Float[AnyArray, "*batch slots 3"] | None = None
    pdg_id: Int[AnyArray, "*batch slots"] | None = None
    extras: dict[str, AnyArray] = field(default_factory=dict)
    per_jet: PerJet = field(default_factory=PerJet)
    collections: Collections = field(default_factory=Collections)
    buckets: tuple[tuple[int, int], ...] = field(default=(), metadata={"static": True})

    @classmethod
    def from_p4(
        cls,
        p4: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        unit: str | None = None,
        keep_beam_particles: bool = False,
        **fields: Any,
    ) -> Self:
        """Construct jets from four-momenta. The construction is differentiable.

        A slot with zero transverse momentum is padding, because its rapidity and azimuth are
        undefined. Outside `jit` and `grad`, `InputError` is raised for momenta that are evidently
        in other coordinates, and for padding that is neither zero nor masked.

        Args:
            p4: (px, py, pz, E), shape (*batch, slots, 4).
            mask: false for padding, shape (*batch, slots).
            unit: "MeV", "GeV" or "TeV", from which `p4` is converted to GeV. The default is GeV,
                with an error for momenta that look like MeV.
            keep_beam_particles: keep a particle with zero pT and nonzero pz, as e+e- algorithms
                need.
            fields: any other attributes of `Jets`.

        Returns:
            The jets, with every field set to 0 in the padding.

        >>> jets = Jets.from_p4([[30.0, 40.0, 0.0, 50.0], [0.0, 0.0, 0.0, 0.0]])
        >>> int(jets.multiplicity), float(jets.pt)
        (1, 50.0)
        """
        gev_per_unit = get_gev_per_unit(unit)
        if gev_per_unit != 1:
            p4 = _to_float(p4) * gev_per_unit
        jets = cls.unchecked(p4, mask=mask, keep_beam_particles=keep_beam_particles, **fields)
        if _is_concrete(jets.p4, jets.mask) and jets.mask.size:
            momenta = np.asarray(jets.p4).reshape(-1, jets.slots, 4)
            present = np.asarray(jets.mask).reshape(-1, jets.slots)
            subsample = slice(None, None, len(present) // checks.CHECKED_JET_COUNT + 1)
            checks.check_momenta(momenta[subsample], present[subsample])
            checks.check_not_negative(momenta[..., 3], "energy")
            if unit is None:
                present = present[subsample]
                checks.check_unit(momenta[subsample][present], present.sum(axis=1))
        return jets

    @classmethod
    def unchecked(
        cls,
        p4: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        per_jet: Mapping[str, ArrayLike] | None = None,
        collections: Mapping[str, Jets] | None = None,
        copy: bool = True,
        keep_beam_particles: bool = False,
        **fields: ArrayLike | None,
    ) -> Self:
        """Construct jets as `from_p4` does, but validate only the shapes.

        Args:
            p4: (px, py, pz, E), shape (*batch, slots, 4), in GeV.
            mask, extras, per_jet, collections, keep_beam_particles, fields: as for `from_p4`.
            copy: if false, arrays without padding are not copied. This requires NumPy arrays.

        Returns:
            The jets, with every field set to 0 in the padding.
        """
        momenta = _to_float(p4)
        if momenta.ndim < 2 or momenta.shape[-1] != 4:
            raise InputError(
                f"p4 must have shape (..., constituents, 4) for px, py, pz, E, not {momenta.shape}"
            )
        shape = momenta.shape[:-1]
        present = (momenta[..., 0] != 0) | (momenta[..., 1] != 0)
        if keep_beam_particles:
            present |= momenta[..., 2] != 0
        # A non-finite pz or E must propagate as NaN, and not be treated as padding.
        present |= ~namespace(momenta).isfinite(momenta[..., 2] + momenta[..., 3])
        if mask is not None:
            present = present & _to_checked_array("mask", mask, shape).astype(bool)
        jets = cls(
            momenta,
            present,
            **{name: _convert_field(name, x, shape) for name, x in fields.items() if x is not None},
            extras={name: _to_checked_array(name, x, shape) for name, x in (extras or {}).items()},
            per_jet=PerJet(
                {
                    name: _to_checked_array(name, x, shape[:-1])
                    for name, x in (per_jet or {}).items()
                }
            ),
            collections=Collections(collections or {}),
        )
        for name, entries in jets.collections.items():
            check_collection(name, entries, jets)
        return jets if not copy and present.all() else jets.cleaned()

    @classmethod
    def from_ptetaphim(
        cls,
        pt: ArrayLike,
        eta: ArrayLike,
        phi: ArrayLike,
        mass: ArrayLike = 0.0,
        *,
        mask: ArrayLike | None = None,
        unit: str | None = None,
        **fields: Any,
    ) -> Self:
        """Construct jets from collider coordinates. The construction is differentiable.

        Args:
            pt: transverse momentum, shape (*batch, slots), in `unit`. A slot with 0 is padding.
            eta, phi, mass: pseudorapidity, azimuth in radians, and mass in `unit`. Each is
                broadcast to the shape of `pt`.
            mask, unit, fields: as for `from_p4`.

        Returns:
            The jets, with every field set to 0 in the padding.
        """
        xp = namespace(pt, eta, phi, mass, mask)
        transverse = _to_float(pt)
        present = transverse != 0
        if mask is not None:
            present = present & _to_checked_array("mask", mask, present.shape).astype(bool)
        if _is_concrete(transverse, present):
            checks.check_not_negative(np.where(present, transverse, 0))
        coordinates = (
            xp.where(present, xp.broadcast_to(xp.asarray(x, transverse.dtype), present.shape), 0)
            for x in (pt, eta, phi, mass)
        )
        return cls.from_p4(kinematics.p4_from_ptetaphim(*coordinates), unit=unit, **fields)

    @staticmethod
    def from_awkward(
        array: Any, *, unit: str | None = None, collections: Mapping[str, Any] | None = None
    ) -> Jets:
        """Construct jets from an Awkward or `vector` array.

        Args:
            array: one list of constituent records per jet, in any standard coordinate system.
                The record fields `charge`, `pdg_id` and `vx`, `vy`, `vz` become attributes, and
                all other fields become `extras`. Jets with collections may instead be records,
                as `to_awkward` returns them.
            unit: as for `from_p4`. It also applies to the collections.
            collections: further arrays like `array`, by name.

        Returns:
            The jets, padded to the largest constituent count.
        """
        import awkward as ak  # slow to import

        from jetjax.data import awkward_arrays

        array, lists = split_awkward_collections(
            array if isinstance(array, ak.Record) else ak.Array(array)
        )
        converted = {}
        for name, entries in (lists | dict(collections or {})).items():
            with locate_collection_errors(name):
                converted[name] = Jets.from_awkward(entries, unit=unit)
        columns, sizes = awkward_arrays.flatten_jet_list(array)
        flat = Jets.unchecked(**build_jet_fields(columns))
        counts = sizes.ravel()
        checks.check_sizes(counts, "jet {}".format)
        flat.check_values(counts.cumsum() - counts, counts, "jet {}".format)
        mask = np.arange(counts.max(initial=1)) < sizes[..., None]

        def pad_field(values: np.ndarray) -> np.ndarray:
            padded = np.zeros(mask.shape + values.shape[1:], values.dtype)
            padded[mask] = values
            return padded

        padded = flat.map_constituents(pad_field)
        fields = {name: getattr(padded, name) for name in (*FIELDS, "mask", "extras")}
        return Jets.from_p4(**fields, collections=converted, unit=unit)

    def to_awkward(self) -> Any:
        """Convert the jets to an Awkward array.

        Returns:
            One list of `vector`'s `Momentum4D` records per jet, without padding. An extra that
            `vector` would take for a coordinate, such as `z`, gets a prefix: `input_z`. A jet with
            collections is a record, with that list as `constituents` and one list per collection.
        """
        import awkward as ak

        from jetjax.data import awkward_arrays

        if self.collections:
            groups = {CONSTITUENTS_FIELD: replace(self, collections=Collections())}
            lists = {name: x.to_awkward() for name, x in (groups | self.collections).items()}
            if not self.batch_shape:
                return ak.Record(lists)
            return ak.zip(lists, depth_limit=len(self.batch_shape))
        mask = np.asarray(self.mask)
        flat = self.map_constituents(lambda values: np.asarray(values)[mask])
        return awkward_arrays.build_records(to_columns(flat), flat.extras, mask.sum(axis=-1))

    def shifted(self, log_pt: Any = 0.0, rapidity: Any = 0.0, phi: Any = 0.0) -> Self:
        """Rescale each constituent, boost it along the beam, and rotate it about the beam.

        Derivatives with respect to the arguments at 0 are those in ln pT, rapidity and azimuth.

        Args:
            log_pt, rapidity, phi: the increments of ln pT, rapidity and azimuth (in radians).
                Each is broadcast to (*batch, slots). A scalar, or an array whose last axis has
                size 1, transforms the whole jet, and so also applies to its collections.

        Returns:
            The transformed jets.
        """
        xp = namespace(self.p4, log_pt, rapidity, phi)
        px, py, pz, energy = xp.moveaxis(self.cleaned().p4, -1, 0)
        log_pt, rapidity, phi = (xp.asarray(x, px.dtype) for x in (log_pt, rapidity, phi))
        cos, sin, cosh, sinh = xp.cos(phi), xp.sin(phi), xp.cosh(rapidity), xp.sinh(rapidity)
        transformed = (
            px * cos - py * sin,
            py * cos + px * sin,
            pz * cosh + energy * sinh,
            energy * cosh + pz * sinh,
        )
        p4 = xp.stack([x * xp.exp(log_pt) for x in transformed], axis=-1)
        per_jet = [x if x.shape[-1:] in ((), (1,)) else 0.0 for x in (log_pt, rapidity, phi)]
        collections = Collections({key: x.shifted(*per_jet) for key, x in self.collections.items()})
        return replace(self, p4=p4, collections=collections)

    def where(self, keep: Bool[AnyArray, "*batch slots"]) -> Self:
        """Mask some constituents.

        Args:
            keep: booleans of shape (*batch, slots).

        Returns:
            The jets, with padding wherever `keep` is false.
        """
        return replace(self, mask=self.mask & keep).cleaned()

    def cleaned(self) -> Self:
        """Return the jets with every field set to 0 in the padding."""

        def zero_padding(values: AnyArray) -> AnyArray:
            mask = self.mask.reshape(self.mask.shape + (1,) * (values.ndim - self.mask.ndim))
            return namespace(mask, values).where(mask, values, np.zeros((), values.dtype))

        collections = Collections({name: x.cleaned() for name, x in self.collections.items()})
        return self._map_constituents(zero_padding, collections)

    def map_constituents(self, function: Callable[[AnyArray], AnyArray]) -> Self:
        """Apply a function to each per-constituent array, `mask` included.

        Args:
            function: takes and returns an array whose leading axes are (*batch, slots).

        Returns:
            The jets with the new arrays, and the same per-jet columns and collections.
        """
        return self._map_constituents(function, self.collections)

    def _map_constituents(
        self, function: Callable[..., AnyArray], collections: Collections
    ) -> Self:
        names = (*FIELDS, "mask", "extras")
        arrays = jax.tree.map(function, {name: getattr(self, name) for name in names})
        return replace(self, **arrays, collections=collections)

    def check_values(
        self, starts: np.ndarray, sizes: np.ndarray, locate: checks.JetLocator
    ) -> None:
        for name in FIELDS:
            if (values := getattr(self, name)) is not None:
                checks.check_values(name, values, self.mask, starts, sizes, locate)

    def require(self, *names: str, by: str) -> None:
        """Raise `InputError` if any field in `names` is absent. `by` names the caller."""
        if missing := [name for name in names if getattr(self, name) is None]:
            raise InputError(
                f"{by} needs each constituent's {' and '.join(missing)}, which these jets lack"
            )

    def __getitem__(self, index: Any) -> Self:
        batch_index = np.index_exp[index]
        batch_ndim = len(self.batch_shape)
        return jax.tree.map(
            lambda x: x[batch_index + (slice(None),) * (x.ndim - batch_ndim)],
            replace(self, buckets=()) if self.buckets else self,
        )

    def __repr__(self) -> str:
        if not hasattr(self.p4, "shape"):  # the leaves are not arrays, as in vmap's `in_axes`
            return f"Jets({vars(self)})"
        groups = {"with": self.fields, "columns": self.per_jet}
        details = "".join(f"; {key} {', '.join(names)}" for key, names in groups.items() if names)
        return f"<Jets of shape {self.batch_shape}, {self.slots} slots, {self.p4.dtype}{details}>"

    def __len__(self) -> int:
        return len(self.mask[..., 0])

    @property
    def fields(self) -> list[str]:
        """The names of the optional fields and extras, then the collections', as in "sv.p4"."""
        optional = [name for name in OPTIONAL_FIELDS if getattr(self, name) is not None]
        return [*optional, *self.extras, *qualify_fields(self.collections)]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the axes before the constituent axis."""
        return self.mask.shape[:-1]

    @property
    def slots(self) -> int:
        """The padded length: the size of the constituent axis."""
        return self.mask.shape[-1]

    @property
    def multiplicity(self) -> Int[AnyArray, "*batch"]:
        """The number of constituents in each jet."""
        return self.mask.sum(axis=-1)

    @property
    def total_p4(self) -> Float[AnyArray, "*batch 4"]:
        """Each jet's four-momentum: the sum of its constituents'."""
        return self.cleaned().p4.sum(axis=-2)

    @property
    def pt(self) -> Scalars:
        """Each jet's transverse momentum in GeV."""
        return self._get_kinematic("pt")

    @property
    def rapidity(self) -> Scalars:
        """Each jet's rapidity."""
        return self._get_kinematic("rapidity")

    @property
    def eta(self) -> Scalars:
        """Each jet's pseudorapidity."""
        return self._get_kinematic("eta")

    @property
    def phi(self) -> Scalars:
        """Each jet's azimuth, from -pi to pi."""
        return self._get_kinematic("phi")

    @property
    def mass(self) -> Scalars:
        """Each jet's invariant mass in GeV."""
        return self._get_kinematic("mass")

    def _get_kinematic(self, name: str) -> Scalars:
        on_host = namespace(self.p4, self.mask) is np
        function = _compute_kinematic if on_host else _compute_kinematic_jit
        return function(self.p4, self.mask, name)


def _compute_kinematic(p4: AnyArray, mask: AnyArray, name: str) -> Scalars:
    jets = Jets(p4, mask)
    if name == "mass":
        return kinematics.mass_of_sum(jets.cleaned().p4)
    return getattr(kinematics, name)(jets.total_p4)


_compute_kinematic_jit = CachedJit(_compute_kinematic, static=["name"])


def _is_concrete(*arrays: AnyArray) -> bool:
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


def _convert_field(name: str, values: ArrayLike, shape: tuple[int, ...]) -> AnyArray:
    check_choice("field", name, OPTIONAL_FIELDS)
    array = _to_checked_array(name, values, shape + FIELDS[name].component_shape)
    return array.astype(np.int32) if FIELDS[name].is_integer else _to_float(array)


def _to_array(values: Any) -> AnyArray:
    return namespace(*jax.tree.leaves(values)).asarray(values)


def _to_float(values: ArrayLike) -> AnyArray:
    """Convert to float32, or to float64 if x64 is enabled and the input is no narrower float."""
    array = _to_array(values)
    is_narrow = jax.numpy.issubdtype(array.dtype, np.floating) and array.dtype.itemsize <= 4
    dtype = np.float32 if is_narrow else jax.dtypes.canonicalize_dtype(float)
    return array.astype(dtype, copy=False)


def _to_checked_array(name: str, values: ArrayLike, shape: tuple[int, ...]) -> AnyArray:
    array = _to_array(values)
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape} to match p4, not {array.shape}")
    return array
