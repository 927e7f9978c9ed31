"""Batch normalization whose statistics exclude the padding."""

from functools import cache
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from jetjax.errors import InputError
from jetjax.nets.batch_context import BatchContext


class BatchNorm(nnx.BatchNorm):
    """An `nnx.BatchNorm` whose statistics cover the real jets of a batch, on all its devices.

    A model substitutes it for every `nnx.BatchNorm` of a tagger. The first axis of its input is
    the jet axis, unless the net accepts buckets.

    Args:
        num_features, use_running_average, axis, momentum, epsilon, dtype, param_dtype, use_bias,
            use_scale, bias_init, scale_init, axis_name, axis_index_groups, use_fast_variance,
            promote_dtype, rngs, bias_metadata, scale_metadata: as for `nnx.BatchNorm`.

    >>> norm = BatchNorm(1, use_running_average=False, epsilon=0, rngs=nnx.Rngs(0))
    >>> values = jnp.array([[1.0], [3.0], [99.0]])
    >>> norm(values, mask=values < 10)[:2].tolist()
    [[-1.0], [1.0]]
    """

    batch_context = BatchContext()

    def set_view(
        self, use_running_average: bool | None = None, batch_context: BatchContext | None = None
    ) -> None:
        """Apply the arguments of `nnx.view`.

        Args:
            use_running_average: if true, the stored statistics are used and not updated.
            batch_context: gives the mask of real jets, and the axis that shards the batch.
        """
        super().set_view(use_running_average)
        if batch_context is not None:
            self.batch_context = batch_context

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalize each feature.

        Args:
            x: the inputs.
            use_running_average: overrides the attribute of that name.
            mask: false for values to exclude from the statistics; broadcast to the shape of `x`.

        Returns:
            An array like `x`.
        """
        if self.use_running_average if use_running_average is None else use_running_average:
            return super().__call__(x, True)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        is_included = self._broadcast_mask(mask, x.shape)
        axes = [axis for axis in range(x.ndim) if axis != self.axis % x.ndim]

        def sum_included(values: Array) -> Array:
            return self._sum_devices(jnp.where(is_included, values, 0).sum(axes))

        count = jnp.maximum(sum_included(jnp.ones_like(x)), 1)
        mean = sum_included(x) / count
        centered = x - jnp.expand_dims(mean, axes)
        variance = sum_included(centered**2) / count
        self._update_running_statistics(mean, variance)
        slope, offset = self._compute_affine(jnp.zeros_like(mean), variance)
        return centered * jnp.expand_dims(slope, axes) + jnp.expand_dims(offset, axes)

    def fit_affine(self, total: Array, total_square: Array, count: Array) -> tuple[Array, Array]:
        """Update the running statistics from sums, for a net that fuses the normalization.

        Args:
            total, total_square: each feature's sum and sum of squares on this device, of shape
                (width,).
            count: the number of terms in those sums.

        Returns:
            The slope and the offset that normalize the batch, each of shape (width,).
        """
        total, total_square, count = self._sum_devices((total, total_square, count))
        count = jnp.maximum(count, 1).astype(total.dtype)
        mean = total / count
        variance = jnp.maximum(total_square / count - mean**2, 0)
        self._update_running_statistics(mean, variance)
        return self._compute_affine(mean, variance)

    def get_running_affine(self) -> tuple[Array, Array]:
        """Return the slope and the offset that normalize with the running statistics."""
        return self._compute_affine(self.mean[...], self.var[...])

    def _broadcast_mask(self, mask: Array | None, shape: tuple[int, ...]) -> Array:
        mask = jnp.broadcast_to(True if mask is None else mask, shape).astype(bool)
        row_mask = self.batch_context.row_mask
        if row_mask is None:
            return mask
        if shape[0] % len(row_mask):
            raise InputError(
                f"the first axis of a BatchNorm's input must be the jet axis, but the shape is "
                f"{shape} for {len(row_mask)} jets"
            )
        return mask & lax.broadcast_in_dim(row_mask.repeat(shape[0] // len(row_mask)), shape, [0])

    def _sum_devices(self, values: Any) -> Any:
        axis_name = self.batch_context.axis_name or self.axis_name
        if axis_name is None:
            return values
        return lax.psum(values, axis_name, axis_index_groups=self.axis_index_groups)

    def _update_running_statistics(self, mean: Array, variance: Array) -> None:
        for running, current in ((self.mean, mean), (self.var, variance)):
            current = lax.stop_gradient(current).astype(running.dtype)
            running.set_value(self.momentum * running[...] + (1 - self.momentum) * current)

    def _compute_affine(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        slope = lax.rsqrt(variance + self.epsilon) * (1 if self.scale is None else self.scale[...])
        return slope, (0 if self.bias is None else self.bias[...]) - mean * slope


def substitute_batch_norms[Module](module: Module) -> Module:
    """Return a copy of `module` that has a `BatchNorm` in place of each other `nnx.BatchNorm`."""

    def substitute(_: Any, node: Any) -> Any:
        if not isinstance(node, nnx.BatchNorm) or isinstance(node, BatchNorm):
            return node
        replacement: BatchNorm = object.__new__(_derive_batch_norm_class(type(node)))
        vars(replacement).update(vars(node))
        return replacement

    return nnx.recursive_map(substitute, module)


@cache
def _derive_batch_norm_class(base: type) -> type:
    """A subclass of `nnx.BatchNorm` keeps its methods, and its `super()` becomes `BatchNorm`."""
    return BatchNorm if base is nnx.BatchNorm else type(base.__name__, (base, BatchNorm), {})


def create_batch_norm(width: int, *, rngs: nnx.Rngs) -> BatchNorm:
    """Return a batch norm with PyTorch's momentum and epsilon, which published weights expect."""
    return BatchNorm(width, use_running_average=False, momentum=0.9, epsilon=1e-5, rngs=rngs)


class BatchNormLinear(nnx.Module):
    """A linear layer followed by batch normalization, which would cancel a bias."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)
        self.norm = create_batch_norm(outputs, rngs=rngs)

    def __call__(
        self, inputs: Float[Array, "*rows inputs"], mask: Bool[Array, "*#rows"]
    ) -> Float[Array, "*rows outputs"]:
        return self.norm(self.linear(inputs), mask=mask[..., None])
