"""The substructure columns of NanoAOD's FatJet collection, as defined in CMSSW."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax.data.jets import Jets
from jetjax.features.correlators import n2
from jetjax.features.four_point import n3
from jetjax.features.grooming import soft_drop
from jetjax.features.nsubjettiness import nbody_basis
from jetjax.kinematics import safe_divide

_RADIUS = 0.8
_N3_MIN_PT = 250.0  # GeV, after grooming
_MISSING_VALUE = -1.0


def cms(jets: Jets) -> dict[str, Float[Array, "*batch"]]:
    """The substructure variables of NanoAOD's FatJet, with CMS's settings for a radius of 0.8.

    Args:
        jets: jets of any batch shape, with PUPPI weights applied.

    Returns:
        Arrays of shape (*batch), by name. `tau1` to `tau4`, `tau21`, `tau32` and `tau43` use
        one-pass kt axes. `msoftdrop` in GeV, `n2b1` and `n3b1` are computed after soft drop with
        z_cut = 0.1 and beta = 0. CMS corrects the energies of the two subjets before it computes
        the mass; this function does not. `n2b1` is -1 for fewer than 3 groomed constituents, and
        `n3b1` for fewer than 4 or for a groomed pT up to 250 GeV.

    >>> jets = Jets.from_ptetaphim([300.0, 100.0], [0.0, 0.4], 0.0)
    >>> round(float(cms(jets)["msoftdrop"]), 1), float(cms(jets)["n2b1"])
    (69.7, -1.0)
    """
    columns = compute_tau_columns(jets, beta=1.0, axes="onepass", norm="scalar_pt", r0=_RADIUS)
    groomed = soft_drop(jets, z_cut=0.1, beta=0.0, r0=_RADIUS)
    has_n3 = (groomed.multiplicity > 3) & (groomed.pt > _N3_MIN_PT)
    return columns | {
        "msoftdrop": groomed.mass,
        "n2b1": jnp.where(groomed.multiplicity > 2, n2(groomed), _MISSING_VALUE),
        "n3b1": jnp.where(has_n3, n3(groomed.where(has_n3[..., None])), _MISSING_VALUE),
    }


def compute_tau_columns(jets: Jets, beta: float, **options: Any) -> dict[str, Array]:
    """Return tau_1 to tau_4 and their ratios, from `nbody_basis`, which clusters only once."""
    basis = nbody_basis(jets, 5, (beta,) * 3, **options)
    tau = {n: basis[..., 3 * (n - 1)] for n in range(1, 5)}
    ratios = {f"tau{n}{n - 1}": safe_divide(tau[n], tau[n - 1]) for n in range(2, 5)}
    return {f"tau{n}": values for n, values in tau.items()} | ratios
