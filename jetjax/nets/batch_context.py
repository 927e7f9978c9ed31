"""What dropout and batch normalization need to know about the batch that they are applied to."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Bool, Int, UInt32


# Compared by identity and not a pytree, so that `nnx.scan` over stacked layers does not slice it.
@dataclass(frozen=True, eq=False)
class BatchContext:
    """The argument `batch_context` of `nnx.view`, which is valid for one call of a net.

    Attributes:
        row_indices: each jet's index in the global batch; by default its row.
        row_mask: false for the padding rows; by default there are none.
        seed: added to the seed of every dropout layer.
        axis_name: the mapped axis over which the batch is sharded, if any.
    """

    row_indices: Int[Array, "jets"] | None = None
    row_mask: Bool[Array, "jets"] | None = None
    seed: UInt32[Array, ""] | None = None
    axis_name: str | None = None

    def slice_rows(self, start: int, stop: int) -> BatchContext:
        """Return the context of the rows from `start` up to `stop`."""
        indices, mask = jax.tree.map(lambda x: x[start:stop], (self.row_indices, self.row_mask))
        return BatchContext(indices, mask, self.seed, self.axis_name)
