"""The two-particle correlation network (arXiv:1911.02020)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jetjax._kernels.layout import gather_filter_inputs
from jetjax._kernels.pair_search import find_best_pairs
from jetjax._kernels.pair_search.filters import Filters
from jetjax.errors import check_minimum
from jetjax.nets.dense import DenseNet
from jetjax.nets.extra_inputs import NO_EXTRAS, GroupEncoder, GroupSizes

# Typical means and deviations of a `features.cloud`. They affect only the initial weights.
_FLOW_SCALES: dict = {"mean": (0.1, 0, 0), "spread": (0.1, 0.2, 0.15)}
_TRACK_SCALES: dict = {
    "mean": (0.05, 0, 0, 0, 0, 0, 0),
    "spread": (0.1, 0.2, 0.15, 1, 0.3, 0.3, 0.3),
}


def get_flow_scales(extra_width: int) -> dict:
    """Return `_FLOW_SCALES`, extended for `extra_width` standardized inputs."""
    mean, spread = _FLOW_SCALES["mean"], _FLOW_SCALES["spread"]
    return {"mean": mean + (0,) * extra_width, "spread": spread + (1,) * extra_width}


class TopPairs(NamedTuple):
    """The k largest outputs of each filter, in decreasing order.

    Attributes:
        outputs: shape (jets, k, filters); 0 where a jet has fewer than k pairs.
        slots: the indices of each pair's particles, of shape (jets, k, filters, 2); -1 where
            there is no pair.
    """

    outputs: Float[Array, "jets k filters"]
    slots: Int[Array, "jets k filters 2"]


class PairFilters(nnx.Module):
    """Independent two-layer ReLU filters on every pair i < j, reduced to each filter's top k.

    It maps `particles` (jets, slots, inputs) and `mask` (jets, slots) to `TopPairs`. Values and
    gradients equal those of `top_k` over all pairs, but memory is linear in the particle count.
    Pairs are ordered by index, so sort the particles first.

    Args:
        inputs: the number of values per particle.
        filters: the number of filters.
        hidden: the hidden width of each filter.
        k: the number of pairs that each filter selects.
        mean, spread: the typical mean and deviation of each value. Each filter is initialized to
            peak at a pair drawn from this distribution, because with a standard initialization
            filters learn slowly or their ReLUs die.
        rngs: seeds the initial weights.

    >>> layer = PairFilters(inputs=3, filters=8, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((5, 20, 3)), jnp.ones((5, 20), bool)).outputs.shape
    (5, 4, 8)
    """

    def __init__(
        self,
        inputs: int,
        filters: int = 64,
        hidden: int = 12,
        k: int = 4,
        *,
        mean: Sequence[float] | float = 0.0,
        spread: Sequence[float] | float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        check_minimum("k", k, 1)
        means, spreads = (
            np.resize(np.array(x, np.float32), (1, 2 * inputs, 1)) for x in (mean, spread)
        )
        glorot = jax.nn.initializers.glorot_uniform(batch_axis=0)
        w1 = glorot(rngs.params(), (filters, 2 * inputs, hidden), jnp.float32) * 0.6 / spreads
        w2 = -abs(glorot(rngs.params(), (filters, hidden, 1), jnp.float32))
        peak = means + spreads * jax.random.normal(
            rngs.params(), (filters, 2 * inputs, 1), w1.dtype
        )
        self.w1 = nnx.Param(w1)
        self.b1 = nnx.Param(-(peak * w1).sum(axis=1))
        self.w2 = nnx.Param(w2)
        self.b2 = nnx.Param(-0.2 * w2.sum(axis=1))
        self.k = k

    def __call__(
        self, particles: Float[Array, "jets slots inputs"], mask: Bool[Array, "jets slots"]
    ) -> TopPairs:
        particles = jnp.where(mask[..., None], particles, 0)
        w1, b1, w2, b2 = (
            jnp.moveaxis(x[...], 0, -1).astype(particles.dtype)
            for x in (self.w1, self.b1, self.w2, self.b2)
        )
        filters = Filters(w1.reshape(2, -1, *b1.shape), b1, w2[:, 0], b2[0])
        indices = find_best_pairs(filters, particles, mask, self.k)
        # Only the selected pairs are differentiated, so the backward pass is cheap.
        outputs = filters(
            gather_filter_inputs(particles, indices[..., 0]),
            gather_filter_inputs(particles, indices[..., 1]),
        )
        return TopPairs(jnp.where(indices[..., 0] >= 0, nnx.relu(outputs), 0), indices)


class PairNet(nnx.Module):
    """The two-particle correlation network: `PairFilters` followed by an MLP (arXiv:1911.02020).

    It maps a dict of "flow" (a `features.Cloud`) and "jet" (jets, 3) to logits of shape (jets, 2).
    The jet's inputs pass through a small layer before they join the filters' outputs.

    Args:
        tracks: whether to add filters on a second `features.Cloud`, under the key "tracks".
        extras: the sizes of the inputs "numbers" and "categories", in the order of "flow".
        rngs: seeds the initial weights.
    """

    def __init__(
        self, tracks: bool = False, *, extras: GroupSizes = NO_EXTRAS.particles, rngs: nnx.Rngs
    ) -> None:
        self.encoder = GroupEncoder(extras, rngs=rngs)
        scales = get_flow_scales(extras.width)
        self.branches = nnx.Dict(flow=PairFilters(3 + extras.width, 64, 12, **scales, rngs=rngs))
        if tracks:
            self.branches["tracks"] = PairFilters(7, 32, 28, **_TRACK_SCALES, rngs=rngs)
        self.jet = nnx.Linear(3, 6, kernel_init=jax.nn.initializers.glorot_uniform(), rngs=rngs)
        filter_count = 64 + 32 if tracks else 64
        self.head = DenseNet(4 * filter_count + 6, [256 if tracks else 128], rngs=rngs)

    def top_pairs(self, inputs: dict) -> dict[str, TopPairs]:
        """Return the selected pairs of each branch, by its key in `inputs`."""
        flow = inputs["flow"]
        inputs = inputs | {"flow": (self.encoder(inputs, flow[0]), flow[1])}
        return {name: layer(*inputs[name][:2]) for name, layer in sorted(self.branches.items())}

    def __call__(self, inputs: dict) -> Float[Array, "jets 2"]:
        outputs = [jax.lax.collapse(x.outputs, 1) for x in self.top_pairs(inputs).values()]
        return self.head(jnp.concatenate([*outputs, nnx.relu(self.jet(inputs["jet"]))], axis=1))
