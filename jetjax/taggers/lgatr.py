"""The Lorentz-equivariant tagger."""

from typing import Literal

import jax.numpy as jnp

from jetjax import nets
from jetjax._compile import cached_jit
from jetjax._kernels.blocks import validate_padded_length
from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.features.jetclass import Variable, compute_particle_inputs, parse_variables
from jetjax.taggers.declared_inputs import DeclaredInputs
from jetjax.taggers.descriptions import JETCLASS_VARIABLES, describe_variables
from jetjax.taggers.input_checks import bind_inputs
from jetjax.taggers.tagger import COSINE_RECIPE, Tagger, create_clipped_adamw

# The vectors, scalars, heads, layers and expansion of `nets.LGATr`.
SIZES = {"small": (8, 32, 4, 4, 2), "published": (32, 96, 8, 12, 4)}
# Its `momentum_unit` and `spurion_scale`. With the published ones, products with the spurions
# dominate those among the particles, and the small net needs many more steps to learn masses.
SCALES = {"small": (2.0, 0.02), "published": (20.0, 1.0)}


def define_lgatr(
    size: Literal["small", "published"] = "small",
    inputs: str = "kin",
    spurions: bool = True,
    extra_inputs: tuple[str, ...] = (),
    collections: tuple[str, ...] = (),
) -> Tagger:
    """Define L-GATr-slim, a Lorentz-equivariant transformer (arXiv:2512.17011).

    Args:
        size: "small" has 45,000 weights, and "published" the paper's 2 million.
        inputs: each particle's scalars, as for `define_particlenet`. "" gives none.
        spurions: whether the beams and the time direction are inputs. Without them and without
            kinematic `inputs`, the score is Lorentz invariant.
        extra_inputs, collections: additional inputs, as `fit_inputs` returns them.
    """
    variables = parse_variables(inputs)
    momentum_unit, spurion_scale = SCALES[size]
    declared = DeclaredInputs.from_options(extra_inputs, collections)
    return Tagger(
        bind_inputs(_compute_lgatr_inputs, declared, variables=variables),
        lambda rngs: nets.LGATr(
            len(variables),
            *SIZES[size],
            spurions=spurions,
            momentum_unit=momentum_unit,
            spurion_scale=spurion_scale,
            extras=declared.sizes,
            rngs=rngs,
        ),
        standardize=False,
        optimizer=create_clipped_adamw,
        learning_rate=3e-3 if size == "small" else 3e-4,
        batch_size=64,
        **COSINE_RECIPE,
        tuning=Tuning(slice_jets=8 if size == "small" else 4, crop=True),
        inputs=f"particles: {describe_variables(variables)}; momenta: (px, py, pz, E) in GeV, of "
        f"the particles and then of each collection; mask: false for padding{declared.describe()}. "
        f"{JETCLASS_VARIABLES}",
    )


@cached_jit("variables", "declared")
def _compute_lgatr_inputs(
    jets: Jets, variables: tuple[Variable, ...], declared: DeclaredInputs
) -> dict:
    validate_padded_length(jets.slots, "lgatr")
    jets = jets.cleaned()
    momenta = declared.append_collections(jets.p4, jets, lambda entries: entries.p4)
    inputs = {
        "particles": jnp.where(jets.mask[..., None], compute_particle_inputs(jets, variables), 0),
        "momenta": declared.propagate_non_finite(momenta, jets),
        "mask": jets.mask,
    }
    return inputs | declared.compute_group(jets) | declared.compute_collections(jets)
