"""Exporting a tagger, from four-momenta to score, with `jax.export`."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export

from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.exporters.inputs import (
    Arrays,
    AuxiliaryOutputs,
    build_jets,
    get_length_names,
    infer_output_axes,
    make_positional,
    make_symbolic_shapes,
)
from jetjax.taggers.trained import TrainedTagger

# The CPU kernels need static shapes, so the symbolic jet axis is split into blocks of this size.
_BLOCK_SIZE = 16
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def compute_outputs(
    tagger: TrainedTagger, jets: Jets, auxiliary: AuxiliaryOutputs | None = None
) -> dict[str, Array]:
    """Return `tagger(jets)` as "score", and any `auxiliary` outputs."""
    return {"score": tagger(jets), **(auxiliary(jets) if auxiliary else {})}


def serialize_tagger(
    tagger: TrainedTagger,
    inputs: Arrays,
    max_length: int,
    auxiliary: AuxiliaryOutputs | None = None,
) -> bytes:
    """Serialize `tagger` for any number of jets like `inputs`, padded to at most `max_length`.

    The serialized function returns the scores, or with `auxiliary` the dict of `compute_outputs`.
    """
    compute_block = partial(compute_outputs, tagger, auxiliary=auxiliary)
    length_names = get_length_names(inputs)
    output_axes = infer_output_axes(compute_block, inputs) if auxiliary else [()]
    for axis in {x for axes in output_axes for x in axes if isinstance(x, str)}:
        if axis not in length_names.values():
            raise InputError(f"an output axis must follow one padded length, but has {axis}")

    def serialize(padded_lengths: Collection[str]) -> bytes:
        def compute_all(arrays: dict[str, Array]) -> Any:
            blocks = {
                name: _split_blocks(
                    x, max_length if length_names.get(name) in padded_lengths else 0
                )
                for name, x in arrays.items()
            }
            outputs = jax.lax.map(lambda block: compute_block(build_jets(block)), blocks)
            lengths = {length: arrays[name].shape[1] for name, length in length_names.items()}
            for (name, x), axes in zip(sorted(outputs.items()), output_axes, strict=True):
                stops = arrays["p4"].shape[0], *map(lengths.get, axes)
                outputs[name] = jax.lax.collapse(x, 0, 2)[tuple(map(slice, stops))]
            return outputs if auxiliary else outputs["score"]

        function = jax.jit(make_positional(compute_all, inputs))
        shapes = make_symbolic_shapes(inputs, max_length).values()
        return bytes(export.export(function, platforms=_PLATFORMS)(*shapes).serialize())

    # Collections are short, so they are padded to `max_length` only if the tagger requires it.
    try:
        return serialize({"slots"})
    except Exception:  # user code on symbolic shapes raises many types
        if set(length_names.values()) == {"slots"}:
            raise
        return serialize(set(length_names.values()))


def _split_blocks(values: Array, padded_length: int) -> Array:
    """Pad and split the jet axis. Pad the next axis to `padded_length`, unless that is 0."""
    block_count = (values.shape[0] + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    shape = (padded_length, *values.shape[2:]) if padded_length else values.shape[1:]
    sizes = zip((block_count * _BLOCK_SIZE, *shape), values.shape, strict=True)
    padded = jnp.pad(values, [(0, full - size) for full, size in sizes])
    return padded.reshape(block_count, _BLOCK_SIZE, *shape)
