"""Dropout whose mask is a cheap hash of each element's jet and indices."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jetjax.nets.batch_context import BatchContext
from jetjax.nets.buckets import BucketLayout

_COUNTER_INCREMENT = np.uint32(0x165667B1)
_AXIS_MULTIPLIER = 0x9E3779B9  # its powers are the strides of the axes in the hash


class JetCounter(nnx.Variable):
    """The state of a `Dropout`, which advances at each call. Checkpoints omit it."""


class Dropout(nnx.Module):
    """A faster `nnx.Dropout` for arrays with a jet axis.

    Drawing a mask with `jax.random` can cost as much as the adjacent layers, so the mask is a hash
    of each element's indices. It depends on neither the padding, the buckets nor the device count.
    `module.eval()` and `nnx.view(module, deterministic=True)` disable it.

    Args:
        rate: the probability of zeroing each element. The others are divided by 1 - rate.
        jets_axis: the input's jet axis.
        rngs: seeds the masks, from its `dropout` stream.

    >>> dropout = Dropout(0.5, rngs=nnx.Rngs(0))
    >>> nnx.view(dropout, deterministic=True)(jnp.ones((1, 3))).tolist()
    [[1.0, 1.0, 1.0]]
    """

    batch_context = BatchContext()

    def __init__(self, rate: float, jets_axis: int = 0, *, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.jets_axis = jets_axis
        self.deterministic = False
        self.counter = JetCounter(jax.random.bits(rngs.dropout(), dtype=jnp.uint32))

    @property
    def is_active(self) -> bool:
        """Whether a call zeroes any elements."""
        return bool(self.rate) and not self.deterministic

    def set_view(
        self, deterministic: bool | None = None, batch_context: BatchContext | None = None
    ) -> None:
        """Apply the arguments of `nnx.view`.

        Args:
            deterministic: if true, the input is returned unchanged.
            batch_context: gives each jet's index in the global batch, and the step's seed.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if batch_context is not None:
            self.batch_context = batch_context

    def __call__(self, inputs: Array, layout: BucketLayout | None = None) -> Array:
        """Zero random elements.

        Args:
            inputs: an array with a jet axis, or with the rows of `layout` as its first axis.
            layout: the buckets that were concatenated to `inputs`, if any.

        Returns:
            An array like `inputs`.
        """
        if layout is None and self.is_active:
            row_count = inputs.shape[self.jets_axis]
            indices = self.batch_context.row_indices
            jet_count = row_count if indices is None else len(indices)
            # A net may have merged another axis, such as the constituents', into the jet axis.
            layout = BucketLayout(((jet_count, row_count // jet_count),))
        if layout is None or not self.is_active:
            return inputs
        return self.apply_mask(inputs, spread_seeds(self.draw_seeds(layout.jet_count), layout))

    def apply_mask(self, inputs: Array, seeds: Array) -> Array:
        """Zero the elements that `seeds` select, if dropout is active. This changes no state.

        Args:
            inputs: an array with a jet axis.
            seeds: a uint32 for each index of that axis.

        Returns:
            An array like `inputs`.
        """
        if not self.is_active:
            return inputs
        bits = lax.broadcast_in_dim(seeds, inputs.shape, [self.jets_axis])
        for axis in set(range(inputs.ndim)) - {self.jets_axis}:
            stride = np.uint32(pow(_AXIS_MULTIPLIER, inputs.ndim - axis, 2**32))
            bits += lax.broadcasted_iota(jnp.uint32, inputs.shape, axis) * stride
        is_retained = _mix_bits(bits) >= np.uint32(self.rate * 2**32)
        return jnp.where(is_retained, inputs * (1 / (1 - self.rate)), 0)

    def draw_seeds(self, jet_count: int) -> Array:
        """Advance the state, and return the seeds of one call.

        Args:
            jet_count: the number of jets in the batch.

        Returns:
            A uint32 seed for each jet.
        """
        context = self.batch_context
        counter = jnp.asarray(self.counter[...])
        self.counter.set_value(counter + _COUNTER_INCREMENT)
        seed = counter if context.seed is None else counter + context.seed
        indices = jnp.arange(jet_count) if context.row_indices is None else context.row_indices
        return _mix_bits(_mix_bits(seed) + indices.astype(jnp.uint32))


def spread_seeds(seeds: Array, layout: BucketLayout) -> Array:
    """Derive a seed for each row of `layout` from the `seeds` of the jets."""
    buckets = zip(layout.split_jets(seeds), layout.shapes, strict=True)
    return _mix_bits(
        layout.concatenate(
            [x[:, None] + jnp.arange(length, dtype=jnp.uint32)[None] for x, (_, length) in buckets]
        )
    )


def _mix_bits(bits: Array) -> Array:
    """Apply MurmurHash3's finalizer: each input bit flips each output bit with probability 1/2."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
