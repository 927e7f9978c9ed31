"""Transformer blocks, on a padded batch or on concatenated buckets."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jetjax._kernels.attention import compute_attention
from jetjax._kernels.chunks import RowChunks
from jetjax.errors import InputError
from jetjax.nets.buckets import BucketLayout
from jetjax.nets.dropout import Dropout, JetCounter, spread_seeds

_MASKED_BIAS = -1e9  # makes a particle's attention weight 0

Rows = Float[Array, "rows width"]
Tokens = Float[Array, "jets width"]
Bias = Float[Array, "jets #heads #queries slots"]

# With PyTorch's epsilon, which published weights expect.
create_layer_norm = partial(nnx.LayerNorm, epsilon=1e-5)
create_rms_norm = partial(nnx.RMSNorm, epsilon=2.0**-23)


def apply_gelu(inputs: Array) -> Array:
    """Apply the exact GELU through erf. `jax.nn.gelu` uses erfc, which is several times slower."""
    return inputs * (0.5 + 0.5 * jax.lax.erf(inputs * 0.5**0.5))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"gelu": apply_gelu, "relu": nnx.relu}


def make_attention_bias(mask: Bool[Array, "jets slots"], dtype: DTypeLike = jnp.float32) -> Bias:
    """Return the additive bias that excludes the padding from attention.

    Args:
        mask: false for padding, of shape (jets, slots).
        dtype: the dtype of the result.

    Returns:
        An array of shape (jets, 1, 1, slots). Add any bias of the pairs to it.
    """
    return jnp.where(mask, 0.0, _MASKED_BIAS).astype(dtype)[:, None, None]


class RowNoise(NamedTuple):
    """The random values of one call of a block, for each row. Each is None if it is not needed.

    Attributes:
        seeds: for the dropout of three activations, of shape (rows, 3).
        branch_scales: drop path's factors on the two residual branches, of shape (rows, 2).
    """

    seeds: Array | None = None
    branch_scales: Array | None = None

    def scale_branch(self, index: int, update: Rows) -> Rows:
        """Apply drop path to the `update` of the branch `index`."""
        scales = self.branch_scales
        return update if scales is None else update * scales[:, index : index + 1]


class Block(nnx.Module):
    """The layers of multi-head attention and of the feed-forward network that follows it."""

    def __init__(
        self,
        width: int,
        heads: int,
        expansion: int,
        create_norm: Callable[..., Any],
        use_bias: bool = True,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise InputError(f"width ({width}) must be a multiple of heads ({heads})")
        create_linear = partial(nnx.Linear, use_bias=use_bias, rngs=rngs)
        self.heads = heads
        self.query = create_linear(width, width)
        self.key = create_linear(width, width)
        self.value = create_linear(width, width)
        self.out = create_linear(width, width)
        self.norm = create_norm(width, rngs=rngs)
        self.dense_norm = create_norm(width, rngs=rngs)
        self.wide = create_linear(width, expansion * width)
        self.narrow = create_linear(expansion * width, width)

    def __call__(
        self,
        particles: Array,
        bias: Bias | Sequence[Bias],
        layout: BucketLayout | None = None,
        mask: Array | None = None,
    ) -> Array:
        """Update each particle by attending to the particles of its jet.

        Args:
            particles: shape (jets, slots, width), or (rows, width) with `layout`.
            bias: added to the attention scores, and broadcast to (jets, heads, slots, slots). With
                `layout`, there is one per bucket.
            layout: the buckets that were concatenated to `particles`, if any.
            mask: false for the padding of `particles`, whose outputs are then arbitrary. The block
                may then skip it, and work in chunks that fit the cache, which pays if it is wide.

        Returns:
            An array like `particles`.
        """
        rows, biases, layout = _as_buckets(particles, bias, layout)
        noise = self._draw_noise(layout)
        project = _fuse_linear_layers(self.query, self.key, self.value)
        projections = self._map_rows(lambda x: project(self.norm(x)), [rows], mask, noise, 0)
        operands = (jnp.split(x, 3, axis=-1) for x in layout.split(projections))
        queries, keys, values = (map(self._split_heads, x) for x in zip(*operands, strict=True))
        by_bucket = self._attend(queries, keys, values, biases, layout)
        attended = layout.concatenate([lax.collapse(x, 2) for x in by_bucket])
        return self._update_rows(rows, attended, noise, mask).reshape(particles.shape)

    def apply_class_attention(
        self,
        tokens: Tokens,
        particles: Array,
        bias: Bias | Sequence[Bias],
        layout: BucketLayout | None = None,
    ) -> Tokens:
        """Update each jet's class token by attending to its particles.

        Args:
            tokens: shape (jets, width).
            particles, layout: as for a call of the block.
            bias: likewise, but broadcast to (jets, heads, 1, slots).

        Returns:
            An array like `tokens`.
        """
        rows, biases, layout = _as_buckets(particles, bias, layout)
        token_layout = BucketLayout(tuple((jet_count, 1) for jet_count, _ in layout.shapes))
        query_inputs, sources, biases = self._list_class_inputs(tokens, rows, biases, layout)

        def multiply_heads(subscripts: str, inputs: Array, layer: nnx.Linear) -> Array:
            kernel = self._split_heads(layer.kernel[...])
            return jnp.einsum(subscripts, *(jnp.asarray(x, layer.dtype) for x in (inputs, kernel)))

        # With one query per head, projecting it and the result is cheaper than projecting every
        # particle. The key's bias shifts all scores equally, and so has no effect.
        queries = self._split_heads(self.query(query_inputs)) * self.heads**0.5
        queries = multiply_heads("jhd,whd->jhw", queries, self.key)
        sources = [x[:, :, None].astype(queries.dtype) for x in sources]
        means = self._attend(
            layout.split_jets(queries[:, :, None]), sources, sources, biases, layout
        )
        attended = multiply_heads("jhw,whd->jhd", jnp.concatenate(means)[:, :, 0], self.value)
        attended = lax.collapse(attended, 1)
        if self.value.bias is not None:
            attended += self.value.bias[None]
        return self._update_rows(tokens, attended, self._draw_noise(token_layout))

    def _list_class_inputs(
        self, tokens: Tokens, rows: Rows, biases: Sequence[Bias], layout: BucketLayout
    ) -> tuple[Tokens, Sequence[Array], Sequence[Bias]]:
        """Return the input of `query`, and each bucket's input of `key` and `value`, and bias."""
        raise NotImplementedError

    def _project_attended(self, attended: Rows, seeds: Array | None) -> Rows:
        """Return the update of the attention branch."""
        raise NotImplementedError

    def _apply_feed_forward(self, rows: Rows, seeds: Array | None = None) -> Rows:
        """Return the update of the feed-forward branch."""
        raise NotImplementedError

    def _scale_residual(self, rows: Rows) -> Rows:
        """Return what the update of the feed-forward branch is added to."""
        return rows

    def _update_rows(
        self, rows: Rows, attended: Rows, noise: RowNoise, mask: Array | None = None
    ) -> Rows:
        """Add the result of attention to `rows`, and then that of the feed-forward network."""
        rows += noise.scale_branch(0, self._project_attended(attended, noise.seeds))
        arrays = [rows] if noise.seeds is None else [rows, noise.seeds]
        update = self._map_rows(self._apply_feed_forward, arrays, mask, noise, 1)
        return self._scale_residual(rows) + noise.scale_branch(1, update)

    def _map_rows(
        self, function: Callable, arrays: list[Array], mask: Any, noise: RowNoise, branch: int
    ) -> Rows:
        """Return `function(*arrays)`. With a `mask`, skip the rows that `branch` leaves out."""
        if mask is None:
            return function(*arrays)
        mask = mask.ravel()
        if noise.branch_scales is not None:
            mask &= noise.branch_scales[:, branch] != 0
        chunks = RowChunks.from_mask(mask, self.wide.out_features)
        return chunks.unpack(chunks.map(function, *map(chunks.pack, arrays)))

    def _get_active_dropouts(self) -> list[Dropout]:
        """Return the dropout of the attention weights, and then those of the two branches."""
        return []

    def _draw_noise(self, layout: BucketLayout) -> RowNoise:
        seeds = [x.draw_seeds(layout.jet_count) for x in self._get_active_dropouts()[1:]]
        return RowNoise(jnp.stack([spread_seeds(x, layout) for x in seeds], 1) if seeds else None)

    def _attend(
        self,
        queries: Iterable[Array],
        keys: Iterable[Array],
        values: Iterable[Array],
        biases: Sequence[Bias],
        layout: BucketLayout,
    ) -> list[Array]:
        """Call `compute_attention` on each bucket."""
        dropouts: list = [None] * len(biases)
        if active_dropouts := self._get_active_dropouts():
            dropout = active_dropouts[0]
            seeds = layout.split_jets(dropout.draw_seeds(layout.jet_count))
            dropouts = [partial(dropout.apply_mask, seeds=x) for x in seeds]
        return list(map(compute_attention, queries, keys, values, biases, dropouts, strict=True))

    def _split_heads(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], self.heads, values.shape[-1] // self.heads)


class AttentionBlock(Block):
    """A pre-norm transformer block: multi-head attention, then a ReLU network; both are residual.

    Args:
        width: the number of values per particle.
        heads: the number of attention heads, which must divide `width`.
        expansion: the ratio of the feed-forward width to `width`.
        epsilon: added to the variance in the layer norms.
        rngs: seeds the initial weights.

    >>> block = AttentionBlock(8, heads=2, rngs=nnx.Rngs(0))
    >>> block(jnp.ones((3, 5, 8)), make_attention_bias(jnp.ones((3, 5), bool))).shape
    (3, 5, 8)
    """

    def __init__(
        self, width: int, heads: int, expansion: int = 4, epsilon: float = 1e-6, *, rngs: nnx.Rngs
    ) -> None:
        super().__init__(
            width, heads, expansion, partial(nnx.LayerNorm, epsilon=epsilon), rngs=rngs
        )

    def _list_class_inputs(
        self, tokens: Tokens, rows: Rows, biases: Sequence[Bias], layout: BucketLayout
    ) -> tuple[Tokens, Sequence[Array], Sequence[Bias]]:
        return self.norm(tokens), layout.split(self.norm(rows)), biases

    def _project_attended(self, attended: Rows, seeds: Array | None) -> Rows:
        return self.out(attended)

    def _apply_feed_forward(self, rows: Rows, seeds: Array | None = None) -> Rows:
        return self.narrow(nnx.relu(self.wide(self.dense_norm(rows))))


def apply_blocks(
    blocks: Sequence[Block],
    rows: Rows,
    biases: Sequence[Bias],
    layout: BucketLayout,
    mask: Bool[Array, "rows"] | None = None,
) -> Rows:
    """Call `blocks` of the same sizes in sequence."""
    return apply_in_sequence(blocks, lambda block, x: block(x, biases, layout, mask), rows)


def apply_class_blocks(
    blocks: Sequence[Block],
    tokens: Tokens,
    rows: Rows,
    biases: Sequence[Bias],
    layout: BucketLayout,
) -> Tokens:
    """Apply the class attention of `blocks` of the same sizes in sequence."""
    return apply_in_sequence(
        blocks, lambda block, x: block.apply_class_attention(x, rows, biases, layout), tokens
    )


def apply_in_sequence[Module: nnx.Module, Values](
    blocks: Sequence[Module], apply_block: Callable[[Module, Values], Values], values: Values
) -> Values:
    """Update `values` with each of `blocks`, which have one structure, and trace only the first."""
    values = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), values)

    @jax.jit
    def apply_layer(state: nnx.State, values: Values) -> tuple[Values, nnx.State]:
        block = nnx.merge(nnx.graphdef(blocks[0]), state, copy=True)
        return apply_block(block, values), nnx.state(block, JetCounter)

    # A scan would copy every activation to and from its buffers, at a third of a step's time.
    for block in blocks:
        values, counters = apply_layer(nnx.state(block), values)
        if any(isinstance(x, Dropout) and x.is_active for _, x in nnx.iter_modules(block)):
            nnx.update(block, counters)
    return values


def _fuse_linear_layers(*layers: nnx.Linear) -> Callable[[Array], Array]:
    """Return a function that concatenates the outputs of `layers`, with one matrix product."""
    kernel = jnp.concatenate([x.kernel[...] for x in layers], axis=1)
    biases = [x.bias[...] for x in layers if x.bias is not None]
    bias, dtype = jnp.concatenate(biases) if biases else None, layers[0].dtype

    def apply_layers(inputs: Array) -> Array:
        outputs = jnp.asarray(inputs, dtype) @ jnp.asarray(kernel, dtype)
        return outputs if bias is None else outputs + jnp.asarray(bias[None], dtype)

    return apply_layers


def _as_buckets(
    particles: Array, bias: Bias | Sequence[Bias], layout: BucketLayout | None
) -> tuple[Rows, Sequence[Bias], BucketLayout]:
    if layout is not None:
        return particles, list(bias), layout
    layout = BucketLayout.from_arrays([particles])
    return layout.concatenate([particles]), [jnp.asarray(bias)], layout
