"""jetjax's extension of the two-particle correlation network, with additional inputs."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jetjax._kernels.layout import gather_filter_inputs
from jetjax.features.clouds import compute_log_inputs, compute_log_pair_inputs
from jetjax.nets.dense import DenseNet
from jetjax.nets.extra_inputs import NO_EXTRAS, GroupEncoder, GroupSizes
from jetjax.nets.flow_net import ParticleSum
from jetjax.nets.pair_net import PairFilters, TopPairs, get_flow_scales

_FILTER_COUNT = 64
_PAIRS_PER_FILTER = 4
_SUM_WIDTH = 64


class PairNetPlus(nnx.Module):
    """`PairNet` with optional additional inputs. Its selected pairs remain interpretable.

    It maps a dict of "flow" (a `features.Cloud`) and "jet" (jets, 2) to logits of shape (jets, 2).

    Args:
        logs: whether the filters also get ln z and ln dR, with z and the angles rescaled.
        symmetric: whether the head gets ln dR, ln kT, ln z and ln m^2 of each filter's best pair.
        sums: whether the head gets learned sums over all particles.
        widths: the width of each hidden layer of the head.
        extras: as for `PairNet`.
        rngs: seeds the initial weights.
    """

    def __init__(
        self,
        logs: bool,
        symmetric: bool,
        sums: bool,
        widths: Sequence[int],
        *,
        extras: GroupSizes = NO_EXTRAS.particles,
        rngs: nnx.Rngs,
    ) -> None:
        self.logs = logs
        self.symmetric = symmetric
        self.encoder = GroupEncoder(extras, rngs=rngs)
        inputs = (5 if logs else 3) + extras.width
        scales = {} if logs else get_flow_scales(extras.width)
        self.filters = PairFilters(inputs, _FILTER_COUNT, k=_PAIRS_PER_FILTER, **scales, rngs=rngs)
        self.sum = ParticleSum(inputs, (32, _SUM_WIDTH), rngs=rngs) if sums else None
        head_inputs = _FILTER_COUNT * _PAIRS_PER_FILTER + 2
        if symmetric:
            head_inputs += _FILTER_COUNT * 4
        if sums:
            head_inputs += _SUM_WIDTH
        self.head = DenseNet(head_inputs, widths, rngs=rngs)

    def top_pairs(self, inputs: dict) -> dict[str, TopPairs]:
        """Return the selected pairs, under the key "flow"."""
        return {"flow": self.filters(self._encode_particles(inputs), inputs["flow"].mask)}

    def __call__(self, inputs: dict) -> Float[Array, "jets 2"]:
        values, mask, _ = inputs["flow"]
        pairs = self.top_pairs(inputs)["flow"]
        head_inputs = [pairs.outputs, inputs["jet"]]
        if self.symmetric:
            best_indices = pairs.slots[:, 0]
            first, second = (
                gather_filter_inputs(values, best_indices[..., n]).swapaxes(1, 2) for n in (0, 1)
            )
            has_pair = best_indices[..., :1] >= 0
            head_inputs.append(jnp.where(has_pair, compute_log_pair_inputs(first, second), 0))
        if self.sum is not None:
            weights = mask.astype(values.dtype) / 32
            head_inputs.append(self.sum(self._encode_particles(inputs), weights))
        return self.head(jnp.concatenate([lax.collapse(x, 1) for x in head_inputs], axis=1))

    def _encode_particles(self, inputs: dict) -> Array:
        values = inputs["flow"].values
        return self.encoder(inputs, compute_log_inputs(values) if self.logs else values)
