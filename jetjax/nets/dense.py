"""The multilayer perceptron that all nets share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import jax
from flax import nnx
from jaxtyping import Array, Float

from jetjax.nets.dropout import Dropout


class DenseNet(nnx.Module):
    """A multilayer perceptron from shape (*batch, inputs) to (*batch, outputs).

    Args:
        inputs: the input width.
        widths: the width of each hidden layer.
        dropout: the dropout rate after each hidden layer; none by default.
        outputs: the output width.
        activation: the function applied after each hidden layer.
        activate_last: whether to apply `activation` to the outputs too.
        kernel_init: the initializer of every layer's kernel.
        rngs: seeds the initial weights and the dropout masks.

    >>> DenseNet(3, [8, 8], outputs=5, rngs=nnx.Rngs(0))(jax.numpy.ones((7, 3))).shape
    (7, 5)
    """

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        dropout: Sequence[float] | None = None,
        *,
        outputs: int = 2,
        activation: Callable[[Array], Array] = nnx.relu,
        activate_last: bool = False,
        kernel_init: nnx.Initializer = jax.nn.initializers.glorot_uniform(),  # noqa: B008
        rngs: nnx.Rngs,
    ) -> None:
        self.layers = nnx.List(
            nnx.Linear(input_width, output_width, kernel_init=kernel_init, rngs=rngs)
            for input_width, output_width in pairwise([inputs, *widths, outputs])
        )
        self.dropouts = nnx.List(Dropout(rate, rngs=rngs) for rate in dropout or [0] * len(widths))
        self.activation = activation
        self.activate_last = activate_last

    def __call__(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        *hidden_layers, output_layer = self.layers
        hidden = inputs
        for layer, dropout in zip(hidden_layers, self.dropouts, strict=True):
            hidden = dropout(self.activation(layer(hidden)))
        outputs = output_layer(hidden)
        return self.activation(outputs) if self.activate_last else outputs
