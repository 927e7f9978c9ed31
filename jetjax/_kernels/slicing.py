"""Running a net on microbatches of jets, which bounds memory and fits the CPU cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax._compile.jax_compat import WIDE_VECTOR_OPTIONS, filter_compiler_options
from jetjax._kernels.blocks import TYPICAL_PADDED_LENGTH, compute_extents
from jetjax._kernels.cropping import map_cropped_blocks
from jetjax._kernels.dispatch import has_symbolic_shape
from jetjax._kernels.memory import estimate_max_batch_size
from jetjax._kernels.partition import Partition, crop_jets, fill_padding_rows
from jetjax.data.jets import Jets

_CACHED_FLOATS = 2**19  # about this many activations of one layer fit in the CPU cache


class Tuning(NamedTuple):
    """Performance settings for a net. They do not change any result beyond rounding.

    Attributes:
        slice_jets: the microbatch size on a CPU: the largest jet count whose activations fit in
            the cache, or 0 for no microbatching. On an accelerator, the microbatch size follows
            from the device memory and the size of the net.
        crop: whether the features and the net accept any padded length, so that jets can be
            grouped by length and their padding removed.
        wide_vectors: train with 512-bit vectors, where the CPU has them. XLA's arctan has given
            wrong results with them, so `train` ignores this if it runs any user code.
    """

    slice_jets: int = 0
    crop: bool = False
    wide_vectors: bool = False

    @classmethod
    def for_activations(cls, floats: int) -> Tuning:
        """Return the settings for a net whose widest layer has `floats` activations per jet."""
        return cls(max(1, _CACHED_FLOATS // floats))

    def on(self, platform: str, net: Callable[[Any], Any], batch: Any) -> Tuning:
        """Return the settings for training `net` on `batch`, with microbatches only if needed."""
        jet_count = _count_rows(batch)
        if platform == "cpu" or not self.slice_jets:
            # Microbatches compile the net once per bucket, and gain nothing if a bucket is one.
            bucket_count = len(batch.buckets) if self.crop and isinstance(batch, Jets) else 0
            is_small = jet_count <= self.slice_jets * bucket_count
            return self._replace(slice_jets=0) if is_small else self
        max_jet_count = estimate_max_batch_size(jax.make_jaxpr(net)(batch), jet_count)
        return self._replace(slice_jets=max_jet_count if max_jet_count < jet_count else 0)

    def get_compiler_options(self, platform: str) -> dict[str, int]:
        is_wide = self.wide_vectors and platform == "cpu"
        return filter_compiler_options(WIDE_VECTOR_OPTIONS) if is_wide else {}

    def fold(
        self,
        add: Callable[[Any, Any, Any], Any],
        total: Any,
        inputs: Any,
        rest: Any,
        row_mask: Array | None = None,
        axis_name: str | None = None,
    ) -> Any:
        """Accumulate `total = add(total, inputs, rest)` over the microbatches of each bucket.

        `rest` has one row per jet, and `add` must ignore a row in which it is 0. The padding rows
        of `row_mask` get the inputs of a real jet. `total` becomes NaN if a jet is truncated.
        """
        partition = Partition.from_inputs(inputs, self.crop, row_mask)
        for microbatches, _ in self._split_batch(partition, inputs, rest, row_mask, axis_name):
            total, _ = lax.scan(lambda total, x: (add(total, *x), None), total, microbatches)
        if not partition.buckets:
            return total
        return jax.tree.map(lambda x: jnp.where(partition.fits.all(), x, jnp.nan), total)

    def map(
        self,
        function: Callable[[Any, Any], Any],
        inputs: Any,
        rest: Any,
        row_mask: Array | None = None,
        axis_name: str | None = None,
    ) -> Any:
        """Return `function(inputs, rest)` by microbatch. The backward pass recomputes each."""
        partition = Partition.from_inputs(inputs, self.crop, row_mask)
        outputs = [
            jax.tree.map(
                partial(_merge_microbatches, jet_count),
                lax.map(jax.checkpoint(lambda x: function(*x)), microbatches),
            )
            for microbatches, jet_count in self._split_batch(
                partition, inputs, rest, row_mask, axis_name
            )
        ]
        return partition.restore_rows(jax.tree.map(lambda *x: jnp.concatenate(x), *outputs))

    def scoring(self, logit: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Return a microbatched `logit(weights, inputs)`, for inputs that have no buckets."""

        def compute_logits(weights: Any, inputs: Any) -> Any:
            if has_symbolic_shape(inputs):
                return logit(weights, inputs)
            crop: Callable[[Any, int], Any]
            if self.crop and isinstance(inputs, Jets):
                extents, length, crop = compute_extents(inputs.mask), inputs.slots, crop_jets
            else:
                extents, length, crop = jnp.zeros(_count_rows(inputs), jnp.int32), 0, lambda x, _: x
            size = self._get_microbatch_size(length)
            return map_cropped_blocks(partial(logit, weights), inputs, crop, extents, length, size)

        return compute_logits if self.slice_jets else logit

    def _get_microbatch_size(self, length: int) -> int:
        return max(1, self.slice_jets * TYPICAL_PADDED_LENGTH // max(length, TYPICAL_PADDED_LENGTH))

    def _split_batch(
        self, partition: Partition, inputs: Any, rest: Any, row_mask: Any, axis_name: str | None
    ) -> Iterator[tuple[tuple[Any, Any], int]]:
        """Yield each bucket's `inputs` and `rest` with a leading microbatch axis, and its size."""
        if row_mask is not None:
            inputs = fill_padding_rows(inputs, row_mask, axis_name)
        for bucket in zip(partition.split(inputs), partition.split_rows(rest), strict=True):
            jet_count = _count_rows(bucket[0])
            length = bucket[0].slots if isinstance(bucket[0], Jets) else 0
            count = -(-jet_count // self._get_microbatch_size(length))
            stack = partial(_stack_microbatches, count)
            yield (stack(bucket[0], "edge"), stack(bucket[1], "constant")), jet_count


def _count_rows(tree: Any) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def _stack_microbatches(count: int, tree: Any, padding_mode: str) -> Any:
    def stack_rows(x: Array) -> Array:
        padding = [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding, padding_mode).reshape(count, -(-len(x) // count), *x.shape[1:])

    return jax.tree.map(stack_rows, tree)


def _merge_microbatches(jet_count: int, outputs: Array) -> Array:
    return lax.collapse(outputs, 0, 2)[:jet_count]
