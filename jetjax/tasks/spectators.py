"""Spectator variables: per-jet quantities, such as the mass, that a score should not depend on."""

from collections.abc import Callable, Iterable

from jaxtyping import Array, Float

from jetjax._runtime.batching import compute
from jetjax.data.columns import format_names, to_numeric_column
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.features.grooming import soft_drop

# The spectators that can be computed from the constituents, without an input column.
COMPUTED_SPECTATORS: dict[str, Callable[[Jets], Float[Array, "jets"]]] = {
    "jet_pt": lambda jets: jets.pt,
    "jet_eta": lambda jets: jets.eta,
    "jet_phi": lambda jets: jets.phi,
    "jet_energy": lambda jets: jets.total_p4[..., 3],
    "jet_mass": lambda jets: jets.mass,
    "jet_nparticles": lambda jets: jets.multiplicity,
    "sd_mass": lambda jets: soft_drop(jets).mass,
}


def add_spectators(sample: Sample, names: Iterable[str]) -> Sample:
    """Return `sample` with a finite column for each name. Existing columns are only validated."""
    for name in names:
        with prefix_errors(sample.name):
            columns = sample.columns()
            if name in columns:
                to_numeric_column(name, columns[name], len(sample))
            elif name in COMPUTED_SPECTATORS:
                values = compute(COMPUTED_SPECTATORS[name], sample, description=f"Computing {name}")
                sample = sample.replace(per_jet=sample.per_jet | {name: values})
            else:
                choices = format_names({**COMPUTED_SPECTATORS, **sample.per_jet}, 30)
                raise InputError(f"these jets have no column {name!r}; choose from {choices}")
    return sample
