"""ParT's embedding of each pair of particles, which biases the attention."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jetjax._kernels.chunks import RowChunks
from jetjax._kernels.dispatch import has_symbolic_shape
from jetjax._kernels.symmetric import expand_unordered_pairs, list_unordered_pairs
from jetjax.nets.attention import Bias, apply_gelu
from jetjax.nets.buckets import BucketLayout
from jetjax.nets.normalization import BatchNormLinear, create_batch_norm

_PAIRS_PER_CHUNK = 1008

Affine = tuple[Array, Array]  # the slope and the offset of a batch norm
Pairs = Float[Array, "rows width"]


class PairEmbedding(nnx.Module):
    """An MLP with batch norms and GELUs, from symmetric pair inputs to each head's attention bias.

    It is evaluated once per unordered pair, the diagonal included.

    Args:
        widths: the width of each layer. The last is the number of heads.
        activate_last: whether to apply a GELU to the biases.
        inputs: the number of values per pair.
        remove_self_pair: whether the diagonal has a bias of 0, and no part in the batch statistics.
        rngs: seeds the initial weights.
    """

    def __init__(
        self,
        widths: Sequence[int],
        activate_last: bool = True,
        inputs: int = 4,
        *,
        remove_self_pair: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.activate_last = activate_last
        self.remove_self_pair = remove_self_pair
        self.norm = create_batch_norm(inputs, rngs=rngs)
        self.layers = nnx.List(
            BatchNormLinear(*sizes, rngs=rngs) for sizes in pairwise([inputs, *widths])
        )

    def __call__(
        self,
        pairs: Sequence[Float[Array, "jets slots slots inputs"]],
        masks: Sequence[Bool[Array, "jets slots"]],
    ) -> list[Bias]:
        """Compute the attention biases.

        Args:
            pairs: an array per bucket, of shape (jets, slots, slots, inputs).
            masks: an array per bucket, of shape (jets, slots); false for padding.

        Returns:
            An array per bucket, of shape (jets, heads, slots, slots).
        """
        list_pairs = partial(list_unordered_pairs, include_diagonal=not self.remove_self_pair)
        pair_lists, pair_masks = zip(*map(list_pairs, pairs, masks, strict=True), strict=True)
        layout = BucketLayout.from_arrays(pair_masks)
        mask = layout.concatenate(pair_masks)
        chunks = RowChunks(mask, 1 if has_symbolic_shape(mask) else _PAIRS_PER_CHUNK)
        rows = chunks.pack(self.norm(layout.concatenate(pair_lists), mask=mask[:, None]))
        if self.norm.use_running_average:
            rows = chunks.map(self._apply_with_running_statistics, rows)
        else:
            rows = self._apply_with_batch_statistics(rows, chunks)
        lengths = [mask.shape[1] for mask in masks]
        biases = map(
            expand_unordered_pairs, layout.split(chunks.unpack(rows)), lengths, strict=True
        )
        if self.remove_self_pair:
            return [jnp.where(jnp.eye(x.shape[-1], dtype=bool)[None, None], 0, x) for x in biases]
        return list(biases)

    def _apply_with_running_statistics(self, rows: Pairs) -> Pairs:
        for index, layer in enumerate(self.layers):
            rows = self._activate(index, layer.norm.get_running_affine(), layer.linear(rows))
        return rows

    def _apply_with_batch_statistics(self, rows: Pairs, chunks: RowChunks) -> Pairs:
        """Make one pass per layer, because each needs the statistics of the whole batch."""
        mask, count = chunks.pack(chunks.row_mask)[:, None], chunks.row_mask.sum()

        def apply_stage(
            index: int, affine: Affine, rows: Pairs, mask: Array
        ) -> tuple[Array, Array]:
            """Return the outputs of the linear layer `index + 1`, and their first two moments."""
            rows = rows if index else self.layers[0].linear(rows)
            rows = self.layers[index + 1].linear(self._activate(index, affine, rows))
            values = jnp.where(mask, rows, 0).astype(affine[0].dtype)
            return rows, jnp.stack([values.sum(axis=0), (values**2).sum(axis=0)])

        # The first layer's sums follow from those of its few inputs, so it needs no pass.
        inputs, kernel = jnp.where(mask, rows, 0), self.layers[0].linear.kernel[...]
        einsum = partial(jnp.einsum, precision="highest")
        total = einsum("i,io->o", inputs.sum(axis=0), kernel)
        total_square = einsum("ij,io,jo->o", einsum("ri,rj->ij", inputs, inputs), kernel, kernel)
        affine = self.layers[0].norm.fit_affine(total, total_square, count)
        if len(self.layers) == 1:
            rows = self.layers[0].linear(rows)
        for index, layer in enumerate(self.layers[1:]):
            stage = partial(apply_stage, index, affine)
            rows, sums = chunks.map_and_sum(stage, rows, mask)
            affine = layer.norm.fit_affine(sums[0], sums[1], count)
        return self._activate(len(self.layers) - 1, affine, rows)

    def _activate(self, index: int, affine: Affine, rows: Pairs) -> Pairs:
        """Apply the batch norm and the activation of the layer `index`."""
        slope, offset = affine
        rows = (rows * slope[None] + offset[None]).astype(rows.dtype)
        return apply_gelu(rows) if self.activate_last or index < len(self.layers) - 1 else rows
