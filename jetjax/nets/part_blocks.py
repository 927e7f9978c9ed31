"""The transformer blocks of each version of ParT."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jetjax.nets.attention import (
    Bias,
    Block,
    RowNoise,
    Rows,
    Tokens,
    apply_gelu,
    create_layer_norm,
    create_rms_norm,
)
from jetjax.nets.buckets import BucketLayout
from jetjax.nets.dropout import Dropout


class ParTBlock(Block):
    """What the blocks of all versions share: their dropout, and their class attention."""

    dropouts: nnx.List[Dropout]  # of the attention weights, and then of three activations

    def _get_active_dropouts(self) -> list[Dropout]:
        return list(self.dropouts) if any(x.is_active for x in self.dropouts) else []

    def _apply_dropout(self, index: int, inputs: Rows, seeds: Array | None) -> Rows:
        if seeds is None:
            return inputs
        return self.dropouts[1 + index].apply_mask(inputs, seeds[:, index])

    def _list_class_inputs(
        self, tokens: Tokens, rows: Rows, biases: Sequence[Bias], layout: BucketLayout
    ) -> tuple[Tokens, Sequence[Array], Sequence[Bias]]:
        parts = layout.split_jets(self.norm(tokens)[:, None]), layout.split(self.norm(rows))
        sources = [jnp.concatenate(x, axis=1) for x in zip(*parts, strict=True)]
        return tokens, sources, [jnp.pad(bias, [(0, 0)] * 3 + [(1, 0)]) for bias in biases]


class NormFormerBlock(ParTBlock):
    """ParT's block: `AttentionBlock` with dropout, GELU, and the norms of arXiv:2110.09456.

    In class attention the token also attends to itself, and its query is not normalized.

    Args:
        width, heads, expansion: as for `AttentionBlock`.
        dropout: the dropout rate of the attention weights and of three activations.
        activation: the activation of the feed-forward network.
        rngs: seeds the initial weights and the dropout masks.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        expansion: int = 4,
        dropout: float = 0.1,
        *,
        activation: Callable[[Array], Array] = apply_gelu,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(width, heads, expansion, create_layer_norm, rngs=rngs)
        self.activation = activation
        self.head_scale = nnx.Param(jnp.ones(heads, jnp.float32))
        self.residual_scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.read_norm = create_layer_norm(width, rngs=rngs)
        self.wide_norm = create_layer_norm(expansion * width, rngs=rngs)
        self.dropouts = nnx.List(Dropout(dropout, rngs=rngs) for _ in range(4))

    def _project_attended(self, attended: Rows, seeds: Array | None) -> Rows:
        head_scales = self.head_scale[...].repeat(attended.shape[1] // self.heads)
        return self._apply_dropout(0, self.read_norm(self.out(attended) * head_scales[None]), seeds)

    def _apply_feed_forward(self, rows: Rows, seeds: Array | None = None) -> Rows:
        hidden = self._apply_dropout(1, self.activation(self.wide(self.dense_norm(rows))), seeds)
        return self._apply_dropout(2, self.narrow(self.wide_norm(hidden)), seeds)

    def _scale_residual(self, rows: Rows) -> Rows:
        return rows * self.residual_scale[None]


class GatedBlock(ParTBlock):
    """A pre-norm transformer block with a SwiGLU feed-forward network (arXiv:2002.05202).

    In class attention the token also attends to itself, and its query is not normalized.

    Args:
        width, heads, expansion: as for `AttentionBlock`.
        dropout: the dropout rate of the attention weights and of three activations.
        drop_path: the probability that a jet skips each residual branch (arXiv:1603.09382).
        use_bias: if false, no layer has a bias, and the norms are RMS norms.
        rngs: seeds the initial weights and the dropout masks.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        expansion: int = 4,
        dropout: float = 0.0,
        *,
        drop_path: float = 0.0,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        create_norm = create_layer_norm if use_bias else create_rms_norm
        super().__init__(width, heads, expansion, create_norm, use_bias, rngs=rngs)
        self.gate = nnx.Linear(width, expansion * width, use_bias=use_bias, rngs=rngs)
        self.dropouts = nnx.List(Dropout(dropout, rngs=rngs) for _ in range(4 if dropout else 0))
        self.drop_path = Dropout(drop_path, rngs=rngs)

    def _draw_noise(self, layout: BucketLayout) -> RowNoise:
        noise = super()._draw_noise(layout)
        if not self.drop_path.is_active:
            return noise
        seeds = self.drop_path.draw_seeds(layout.jet_count)
        scales = self.drop_path.apply_mask(jnp.ones((layout.jet_count, 2), jnp.float32), seeds)
        buckets = zip(layout.split_jets(scales), layout.shapes, strict=True)
        per_row = [jnp.broadcast_to(x[:, None], (*shape, 2)) for x, shape in buckets]
        return noise._replace(branch_scales=layout.concatenate(per_row))

    def _project_attended(self, attended: Rows, seeds: Array | None) -> Rows:
        return self._apply_dropout(0, self.out(attended), seeds)

    def _apply_feed_forward(self, rows: Rows, seeds: Array | None = None) -> Rows:
        rows = self.dense_norm(rows)
        hidden = self._apply_dropout(1, nnx.silu(self.gate(rows)) * self.wide(rows), seeds)
        return self._apply_dropout(2, self.narrow(hidden), seeds)
