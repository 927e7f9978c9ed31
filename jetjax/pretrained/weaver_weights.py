"""Conversion of weaver's ParticleNet and ParT state dicts to jetjax's options and array names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from jetjax.errors import InputError

Arrays = dict[str, np.ndarray]

_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod|mod|part|pn)\.)+")
_BLOCK_NORM_NAMES = {"pre_attn_norm": "norm", "pre_fc_norm": "dense_norm"}
_NORMFORMER_NORM_NAMES = {"post_attn_norm": "read_norm", "post_fc_norm": "wide_norm"}


class ConvertedWeights(NamedTuple):
    """A converted state dict.

    Attributes:
        tagger: "particlenet" or "part".
        options: the tagger's options that the arrays' shapes determine.
        arrays: the weights, by dotted attribute path in the jetjax net.
        input_counts: the number of inputs of each particle list.
    """

    tagger: str
    options: dict[str, Any]
    arrays: Arrays
    input_counts: tuple[int, ...]


def has_legacy_attention(state: Arrays) -> bool:
    """Return whether `state` is from weaver 0.4 or older, which always interleaves the heads."""
    return any(name.endswith("attn.in_proj_weight") for name in state)


def convert_state_dict(
    state: Arrays, list_names: Sequence[str] = ("pf",), interleave_heads: bool = False
) -> ConvertedWeights:
    """Convert every array of `state`, or raise `InputError` if one is missing or unexpected.

    Args:
        state: the arrays, by PyTorch name.
        list_names: the name of the constituents in weaver's config, and then of each collection.
        interleave_heads: whether ParT interleaves the channels of its attention heads.
    """
    converter = _Converter(state)
    embeddings = {list_names[0]: "embedding"}
    embeddings |= {name: f"extras.collections.{name}" for name in list_names[1:]}
    if "edge_convs.0.convs.0.weight" in converter.remaining:
        tagger = "particlenet"
        options = _convert_particle_net(converter, embeddings)
    elif "cls_token" in converter.remaining:
        tagger = "part"
        options = _convert_particle_transformer(converter, embeddings, interleave_heads)
    else:
        raise InputError(f"is neither ParticleNet nor ParT: it starts with {next(iter(state))!r}")
    options["hidden"] = _convert_head(converter, has_hidden_bias=options.get("version") != 3)
    if converter.remaining:
        unexpected = next(iter(converter.remaining))
        raise InputError(f"has {unexpected!r}, which jetjax's {tagger} does not have")
    arrays = converter.converted
    # ParticleNet has no embedding unless it has collections.
    names = [f"{x}.norm.mean" for x in embeddings.values()]
    input_counts = tuple(arrays[x if x in arrays else "norm.mean"].size for x in names)
    return ConvertedWeights(tagger, options, arrays, input_counts)


class _Converter:
    """Moves arrays from `remaining`, by PyTorch name (`source`), to `converted`, by `target`."""

    def __init__(self, state: Arrays) -> None:
        self.converted: Arrays = {}
        self.remaining = {
            _WRAPPER_PREFIXES.sub("", name): values.astype(np.float32)
            for name, values in state.items()
            if not name.endswith("num_batches_tracked")
        }
        for name, values in self.remaining.items():
            if not np.isfinite(values).all():
                raise InputError(f"{name!r} holds a weight that is not finite")

    def iterate_indices(self, pattern: str, start: int = 0, step: int = 1) -> Iterator[int]:
        """Yield `start`, `start + step` and so on, while `pattern.format(index)` names an array."""
        return takewhile(lambda index: pattern.format(index) in self.remaining, count(start, step))

    def pop_array(self, name: str) -> np.ndarray:
        if name not in self.remaining:
            raise InputError(f"lacks {name!r}, so its architecture is not supported")
        return self.remaining.pop(name)

    def convert_linear(self, source: str, target: str, has_bias: bool = True) -> int:
        """Convert a linear layer or a convolution of size 1, and return its output width."""
        weight = self.pop_array(f"{source}.weight")
        self.converted[f"{target}.kernel"] = weight.reshape(len(weight), -1).T
        if has_bias:
            self.converted[f"{target}.bias"] = self.pop_array(f"{source}.bias")
        return len(weight)

    def convert_layer_norm(self, source: str, target: str, has_bias: bool = True) -> None:
        self.converted[f"{target}.scale"] = self.pop_array(f"{source}.weight")
        if has_bias:
            self.converted[f"{target}.bias"] = self.pop_array(f"{source}.bias")

    def convert_batch_norm(self, source: str, target: str) -> None:
        self.convert_layer_norm(source, target)
        self.converted[f"{target}.mean"] = self.pop_array(f"{source}.running_mean")
        self.converted[f"{target}.var"] = self.pop_array(f"{source}.running_var")

    def convert_normed_linear(self, linear_source: str, norm_source: str, target: str) -> int:
        """Convert a linear layer followed by a batch norm, and return its output width."""
        self.convert_batch_norm(norm_source, f"{target}.norm")
        if f"{linear_source}.bias" in self.remaining:  # fold the bias into the running mean
            self.converted[f"{target}.norm.mean"] -= self.pop_array(f"{linear_source}.bias")
        return self.convert_linear(linear_source, f"{target}.linear", has_bias=False)


def _convert_head(converter: _Converter, has_hidden_bias: bool) -> tuple[int, ...]:
    """Convert the final dense layers, and return the hidden widths."""
    hidden_widths = tuple(
        converter.convert_linear(f"fc.{index}.0", f"head.layers.{index}", has_hidden_bias)
        for index in converter.iterate_indices("fc.{}.0.weight")
    )
    # The authors' fine-tuned ParticleNet has its new output layer in a separate module.
    source = "fc_out" if "fc_out.weight" in converter.remaining else f"fc.{len(hidden_widths)}"
    converter.convert_linear(source, f"head.layers.{len(hidden_widths)}")
    return hidden_widths


def _convert_particle_net(converter: _Converter, embeddings: Mapping[str, str]) -> dict[str, Any]:
    for name, target in embeddings.items() if len(embeddings) > 1 else ():
        source = f"{name}_conv.conv"
        converter.convert_batch_norm(f"{source}.0", f"{target}.norm")
        converter.convert_normed_linear(f"{source}.1", f"{source}.2", f"{target}.layer")
    converter.convert_batch_norm("bn_fts", "norm")
    convolutions = tuple(
        _convert_edge_convolution(converter, f"edge_convs.{index}", f"convolutions.{index}")
        for index in converter.iterate_indices("edge_convs.{}.convs.0.weight")
    )
    fusion_width = 0
    if "fusion_block.0.weight" in converter.remaining:
        fusion_width = converter.convert_normed_linear("fusion_block.0", "fusion_block.1", "fusion")
    return {"convolutions": convolutions, "fusion": fusion_width}


def _convert_edge_convolution(converter: _Converter, source: str, target: str) -> tuple[int, ...]:
    if f"{source}.sc.weight" in converter.remaining:
        converter.convert_normed_linear(f"{source}.sc", f"{source}.sc_bn", f"{target}.shortcut")
    return tuple(
        converter.convert_normed_linear(
            f"{source}.convs.{index}", f"{source}.bns.{index}", f"{target}.layers.{index}"
        )
        for index in converter.iterate_indices(source + ".convs.{}.weight")
    )


def _convert_embedding(converter: _Converter, source: str, target: str) -> list[int]:
    """Convert an `nn.Sequential` with three modules per layer, and return the layers' widths."""
    converter.convert_batch_norm(f"{source}.input_bn", f"{target}.norm")
    widths = []
    for layer, index in enumerate(converter.iterate_indices(source + ".embed.{}.weight", step=3)):
        converter.convert_layer_norm(f"{source}.embed.{index}", f"{target}.norms.{layer}")
        widths.append(
            converter.convert_linear(f"{source}.embed.{index + 1}", f"{target}.layers.{layer}")
        )
    return widths


def _convert_particle_transformer(
    converter: _Converter, embeddings: Mapping[str, str], interleave_heads: bool
) -> dict[str, Any]:
    widths, *_ = (
        _convert_embedding(converter, f"{name}_embed" if len(embeddings) > 1 else "embed", target)
        for name, target in embeddings.items()
    )
    options: dict[str, Any] = {"version": (version := _detect_version(converter))}
    if "pair_embed.embed.0.weight" in converter.remaining:
        *pair_widths, options["heads"] = _convert_pair_embedding(converter)
        options["pair_widths"] = tuple(pair_widths)
    else:
        options["pair_embedding"] = False
        if "blocks.0.c_attn" in converter.remaining:  # else no array depends on the head count
            options["heads"] = converter.remaining["blocks.0.c_attn"].size
    block_widths, readout_widths = (
        [
            _convert_block(converter, f"{source}.{i}", f"{target}.{i}", version, interleave_heads)
            for i in converter.iterate_indices(source + ".{}.fc1.weight")
        ]
        for source, target in (("blocks", "blocks"), ("cls_blocks", "readouts"))
    )
    if not (widths and block_widths and readout_widths):
        raise InputError("lacks the embedding, the blocks or the class blocks of ParT")
    converter.converted["token"] = converter.pop_array("cls_token")
    converter.convert_layer_norm("norm", "norm", has_bias=version < 3)
    return options | {
        "widths": tuple(widths),
        "layers": len(block_widths),
        "readouts": len(readout_widths),
        "expansion": block_widths[0] // widths[-1],
    }


def _detect_version(converter: _Converter) -> int:
    """Version 2 adds the gate of the feed-forward network, and version 3 removes the biases."""
    if "blocks.0.fc1_g.weight" not in converter.remaining:
        return 1
    return 2 if "blocks.0.fc1.bias" in converter.remaining else 3


def _convert_pair_embedding(converter: _Converter) -> list[int]:
    """Convert the pair embedding, and return its layers' widths."""
    source = "pair_embed.embed"
    converter.convert_batch_norm(f"{source}.0", "pair_embedding.norm")
    indices = converter.iterate_indices(source + ".{}.weight", start=1, step=3)
    return [
        converter.convert_normed_linear(
            f"{source}.{index}", f"{source}.{index + 1}", f"pair_embedding.layers.{layer}"
        )
        for layer, index in enumerate(indices)
    ]


def _convert_block(
    converter: _Converter, source: str, target: str, version: int, interleave_heads: bool
) -> int:
    """Convert an attention block, and return the width of its feed-forward network."""
    has_bias = version < 3
    is_legacy = f"{source}.attn.in_proj_weight" in converter.remaining
    projection_prefix = f"{source}.attn.in_proj_" if is_legacy else f"{source}.attn.in_proj."
    suffixes = {"weight": "kernel"} | ({"bias": "bias"} if has_bias else {})
    for source_suffix, target_suffix in suffixes.items():
        stacked = converter.pop_array(projection_prefix + source_suffix)
        for name, values in zip(("query", "key", "value"), np.split(stacked, 3), strict=True):
            converter.converted[f"{target}.{name}.{target_suffix}"] = values.T
    converter.convert_linear(f"{source}.attn.out_proj", f"{target}.out", has_bias)
    if version == 1:
        _convert_normformer_layers(converter, source, target, interleave_heads)
    else:
        converter.convert_linear(f"{source}.fc1_g", f"{target}.gate", has_bias)
    for source_norm, target_norm in _BLOCK_NORM_NAMES.items():
        converter.convert_layer_norm(f"{source}.{source_norm}", f"{target}.{target_norm}", has_bias)
    converter.convert_linear(f"{source}.fc2", f"{target}.narrow", has_bias)
    return converter.convert_linear(f"{source}.fc1", f"{target}.wide", has_bias)


def _convert_normformer_layers(
    converter: _Converter, source: str, target: str, interleave_heads: bool
) -> None:
    """Convert the scales and norms that only version 1 has."""
    converted = converter.converted
    head_scale = converter.pop_array(f"{source}.c_attn")
    if interleave_heads:  # fold the scaling and the permutation into the output layer
        width = len(converted[f"{target}.out.bias"])
        permutation = np.arange(width).reshape(len(head_scale), -1).T.ravel()
        channel_scale = head_scale.repeat(width // len(head_scale))
        for name in (f"{target}.out.kernel", f"{target}.out.bias"):
            converted[name] = (converted[name] * channel_scale)[..., permutation]
        head_scale = np.ones_like(head_scale)
    converted[f"{target}.head_scale"] = head_scale
    converted[f"{target}.residual_scale"] = converter.pop_array(f"{source}.w_resid")
    for source_norm, target_norm in _NORMFORMER_NORM_NAMES.items():
        converter.convert_layer_norm(f"{source}.{source_norm}", f"{target}.{target_norm}")
