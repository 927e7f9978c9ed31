"""Pure functions of `Jets`.

Each accepts any batch shape and works under `jit`, `vmap` and `grad`. No result depends on padding,
on the order of the constituents (except at exact ties), or on the jet's azimuth.
"""

from jetjax.features.angularities import angularity, jet_charge
from jetjax.features.clouds import Cloud, Order, cloud
from jetjax.features.clustering import Subjets, Tree, cluster, exclusive_subjets, subjet_masses
from jetjax.features.cms_columns import cms
from jetjax.features.correlators import Correlators, c2, correlators, d2, energy_correlation, n2
from jetjax.features.energy_correlators import e3c, eec
from jetjax.features.four_point import n3
from jetjax.features.grooming import collinear_drop, soft_drop
from jetjax.features.images import image
from jetjax.features.inclusive import filter, inclusive_jets, trim
from jetjax.features.lund import Lund, lund, lund_image
from jetjax.features.lund_tree import LundTree, lund_tree
from jetjax.features.merging_scales import merging_scales
from jetjax.features.nsubjettiness import (
    nbody_basis,
    nbody_names,
    nsubjettiness,
    nsubjettiness_ratio,
)
from jetjax.features.pairs import Pairs, pair_asymmetry, pair_delta_r, pairs
from jetjax.features.pileup import (
    charged_hadron_subtraction,
    pileup_tracks,
    puppi,
    puppi_weights,
    soft_killer,
)
from jetjax.features.polynomials import efp_graphs, efp_names, efps
from jetjax.features.spectral import spectral_emd, spectral_emd_matrix
from jetjax.features.telescoping import telescoping, telescoping_names

__all__ = [
    "Cloud",
    "Correlators",
    "Lund",
    "LundTree",
    "Order",
    "Pairs",
    "Subjets",
    "Tree",
    "angularity",
    "c2",
    "charged_hadron_subtraction",
    "cloud",
    "cluster",
    "cms",
    "collinear_drop",
    "correlators",
    "d2",
    "e3c",
    "eec",
    "efp_graphs",
    "efp_names",
    "efps",
    "energy_correlation",
    "exclusive_subjets",
    "filter",
    "image",
    "inclusive_jets",
    "jet_charge",
    "lund",
    "lund_image",
    "lund_tree",
    "merging_scales",
    "n2",
    "n3",
    "nbody_basis",
    "nbody_names",
    "nsubjettiness",
    "nsubjettiness_ratio",
    "pair_asymmetry",
    "pair_delta_r",
    "pairs",
    "pileup_tracks",
    "puppi",
    "puppi_weights",
    "soft_drop",
    "soft_killer",
    "spectral_emd",
    "spectral_emd_matrix",
    "subjet_masses",
    "telescoping",
    "telescoping_names",
    "trim",
]
