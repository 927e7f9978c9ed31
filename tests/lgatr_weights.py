"""Seeded weights in the layout of the `lgatr` package, and their conversion to jetjax's."""

from pathlib import Path

import numpy as np

FIXTURE = Path(__file__).parent / "fixtures/lgatr.npz"
CASES = {
    "small": {"size": "small"},
    "invariant": {"size": "small", "inputs": "", "spurions": False},
    "published": {"size": "published"},
}
RENAMED = {
    "net.linear_in.linear_s": "embedding.layers.0",
    "net.linear_in.weight_v": "vector_kernel",
    "net.linear_out.linear_s": "head",
    "net.blocks": "blocks",
    "norm1.weight_v": "norm.vector_scale",
    "norm1.weight_s": "norm.scalar_scale",
    "norm2.weight_v": "dense_norm.vector_scale",
    "norm2.weight_s": "dense_norm.scalar_scale",
    "attention.linear_in": "projection",
    "attention.linear_out": "out",
    "mlp.layers.0.linear": "wide",
    "mlp.layers.1": "narrow",
    "weight_v": "vector_kernel",
    "linear_s": "scalar",
    "weight": "kernel",
}


def make_seeded_weights(shapes):
    """Return weights that, unlike the initial ones, give every layer a large effect."""
    generator, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = generator.normal(size=shape)
        if len(shape) == 2:
            values = 0.7 * noise / shape[1] ** 0.5
        else:
            values = 0.2 * noise + (0 if name.endswith("bias") else 1)
        weights[name] = values.astype(np.float32)
    return weights


def convert_weights(weights, heads):
    """Return the package's `weights` under jetjax's checkpoint keys."""
    converted = {}
    for name, values in weights.items():
        if "attention.linear_in" in name:  # its outputs have the heads last
            values = (
                values.reshape(3, -1, heads, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        if values.size:
            converted[f"net-{name.replace('.', '-')}"] = values.T
    return converted
