"""The gradient of a tagger's logit with respect to each constituent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.taggers.trained import TrainedTagger


class Saliency(NamedTuple):
    """Derivatives of the logit with respect to each constituent's ln pT, rapidity and azimuth."""

    log_pt: Float[Array, "*batch slots"]
    rapidity: Float[Array, "*batch slots"]
    phi: Float[Array, "*batch slots"]


def saliency(tagger: TrainedTagger, jets: Jets, of_class: str | None = None) -> Saliency:
    """Compute the gradient of the logit with respect to the arguments of `Jets.shifted`, at 0.

    Args:
        tagger: a trained tagger.
        jets: jets of any batch shape.
        of_class: the class whose log odds against all other classes are differentiated. It is
            required if the tagger has more than two classes.

    Returns:
        The derivatives `log_pt`, `rapidity` and `phi`, each of shape (*batch, slots). They are in
        the constituent order of `jets`, and are 0 in the padding.
    """
    if of_class is not None:
        tagger = tagger.of_class(of_class)
    if len(tagger.classes) > 2:
        raise InputError(
            f"the tagger has {len(tagger.classes)} classes; set `of_class` to one of "
            f"{', '.join(tagger.classes)}"
        )
    zeros = jnp.zeros(jets.mask.shape, jets.p4.dtype)
    compute_gradient = jax.grad(lambda shifts: tagger.logit(jets.shifted(*shifts)).sum())
    return compute_gradient(Saliency(zeros, zeros, zeros))
