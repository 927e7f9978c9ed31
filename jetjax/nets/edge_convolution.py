"""EdgeConv: a convolution over each particle's nearest neighbors (arXiv:1801.07829)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jetjax._kernels.chunks import RowChunks, take_rows
from jetjax.nets.buckets import BucketLayout
from jetjax.nets.normalization import BatchNorm, BatchNormLinear

Mask = Bool[Array, "rows"]
Particles = Float[Array, "rows width"]
NeighborIndices = Int[Array, "rows neighbors"]
Edges = Float[Array, "rows neighbors width"]
Affine = tuple[Array, Array]  # a batch norm's slope and offset


def find_nearest_neighbors(
    points: Particles, mask: Mask, neighbor_count: int, layout: BucketLayout
) -> NeighborIndices:
    """Find each particle's nearest other particles in its jet, by Euclidean distance.

    Args:
        points: shape (rows, dimensions), from `layout.concatenate`.
        mask: shape (rows,); false for padding.
        neighbor_count: the number of neighbors. Every bucket's length must exceed it.
        layout: the buckets of the batch.

    Returns:
        Row indices of shape (rows, neighbor_count). A jet with too few particles gets its padding.
    """

    def search_bucket(points: Array, mask: Array, row_indices: Array) -> Array:
        # Minus half the squared distance, up to a term that is constant along each row.
        products = jnp.einsum("jia,jka->jik", points, points, precision="highest")
        similarity = products - (points**2).sum(axis=-1)[:, None] / 2
        similarity = jnp.where(mask[:, None], similarity, jnp.finfo(points.dtype).min)
        similarity = jnp.where(jnp.eye(mask.shape[1], dtype=bool)[None], -jnp.inf, similarity)
        return row_indices[:, :1, None] + lax.top_k(similarity, neighbor_count)[1]

    arrays = _promote(lax.stop_gradient(points)), mask, jnp.arange(mask.shape[0], dtype=jnp.int32)
    return layout.concatenate(list(map(search_bucket, *map(layout.split, arrays), strict=True)))


class EdgeConvolution(nnx.Module):
    """The mean over each particle's neighbors j of an MLP on (x, x_j - x), plus a shortcut.

    Args:
        inputs: the number of values per particle.
        widths: the width of each layer, which has a batch norm and a ReLU.
        rngs: seeds the initial weights.
    """

    def __init__(self, inputs: int, widths: Sequence[int], *, rngs: nnx.Rngs) -> None:
        outputs = widths[-1]
        self.max_width = max(widths)
        self.layers = nnx.List(
            BatchNormLinear(*sizes, rngs=rngs) for sizes in pairwise([2 * inputs, *widths])
        )
        self.shortcut = None if inputs == outputs else BatchNormLinear(inputs, outputs, rngs=rngs)

    def __call__(self, particles: Particles, neighbors: NeighborIndices, mask: Mask) -> Particles:
        """Apply the convolution to the particles of all jets.

        Args:
            particles: shape (rows, inputs); 0 in the padding.
            neighbors: row indices of shape (rows, neighbor_count), from `find_nearest_neighbors`.
            mask: shape (rows,); false for padding, which the batch statistics exclude.

        Returns:
            An array of shape (rows, widths[-1]), which is 0 in the padding.
        """
        chunks = RowChunks.from_mask(mask, neighbors.shape[1] * self.max_width)
        dtype = self.layers[0].linear.dtype or particles.dtype
        first_kernel, *kernels = (layer.linear.kernel[...] for layer in self.layers)
        # The first layer is linear in x and in x_j, so its matmuls are per particle, not per edge.
        center_kernel, difference_kernel = jnp.split(first_kernel, 2)
        center_terms = _make_matmul(center_kernel - difference_kernel, dtype)(particles)
        # The gradient of this table is a sum over edges, which needs float32.
        neighbor_terms = _promote(_make_matmul(difference_kernel, dtype)(particles))

        def gather_edges(center_terms: Particles, neighbors: NeighborIndices) -> Edges:
            return (center_terms[:, None] + take_rows(neighbor_terms, neighbors)).astype(dtype)

        # A stage is what follows a layer's batch norm and ReLU: the next matmul, or the mean.
        stages: list[Callable[[Edges], Array]] = [_make_matmul(x, dtype) for x in kernels]
        stages.append(lambda edges: edges.mean(axis=1))
        norms = [layer.norm for layer in self.layers]

        def apply_all_layers(center_terms: Particles, neighbors: NeighborIndices) -> Particles:
            values = gather_edges(center_terms, neighbors)
            for norm, stage in zip(norms, stages, strict=True):
                values = _apply_stage(stage, norm.get_running_affine(), values)
            return values

        packed_inputs = chunks.pack(center_terms), chunks.pack(neighbors)
        if norms[0].use_running_average:
            values = chunks.map(apply_all_layers, *packed_inputs)
        else:  # one pass per layer, because each needs the statistics of the whole batch
            values, packed_mask = gather_edges(*packed_inputs), chunks.pack(mask)
            for norm, stage in zip(norms, stages, strict=True):
                affine = _fit_affine(norm, values, packed_mask)
                values = chunks.map(partial(_apply_stage, stage, affine), values)
        shortcut = self.shortcut(particles, mask) if self.shortcut else particles
        return jnp.where(mask[:, None], nnx.relu(shortcut + chunks.unpack(values)), 0)


def _make_matmul(kernel: Array, dtype: DTypeLike) -> Callable[[Array], Array]:
    """Return the function `x @ kernel`, which computes in `dtype`."""
    transposed = kernel.T.astype(dtype)  # the gradient of this form is faster
    return lambda x: jnp.einsum("...i,oi->...o", x.astype(dtype), transposed)


def _apply_stage(stage: Callable[[Edges], Array], affine: Affine, edges: Edges) -> Array:
    slope, offset = (x[None, None] for x in affine)
    return stage(nnx.relu(edges * slope + offset))


def _fit_affine(norm: BatchNorm, edges: Edges, mask: Mask) -> Affine:
    """Update the running statistics of `norm`, and return the map that normalizes `edges`."""
    edges = _promote(edges)
    total, total_square = (
        jnp.where(mask[:, None], x.sum(axis=1), 0).sum(axis=0) for x in (edges, edges * edges)
    )
    return norm.fit_affine(total, total_square, mask.sum() * edges.shape[1])


def _promote(values: Array) -> Array:
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))
