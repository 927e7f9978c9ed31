"""Fine-tuning: copy the weights of another run, and train the head on a frozen backbone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax import Array

from jetjax._compile import CachedJit
from jetjax.data.jets import Jets
from jetjax.errors import InputError, prefix_errors
from jetjax.nets.heads import (
    find_head_path,
    find_output_layer_path,
    get_submodule,
    replace_submodule,
)
from jetjax.taggers import Tagger
from jetjax.taggers.auxiliary_models import build_heads_model, get_initial_weights
from jetjax.taggers.model import Model, PrecomputedFeatures


def copy_weights(model: Model, pretrained: Model, source: Path, skip_output_layer: bool) -> None:
    """Copy the variables of `pretrained` into `model`. `source` names the run in errors."""
    path = find_output_layer_path(model.net) if skip_output_layer else None
    skip_prefix = None if path is None else "-".join(map(str, ("net", *path, "")))
    with prefix_errors(source):
        model.load_weights(get_initial_weights(model, pretrained), skip_prefix=skip_prefix)


class _RecordingIdentity(nnx.Module):
    """An identity layer that replaces the head and passes its input to `record`."""

    def __init__(self, record: Callable[[Array], None]) -> None:
        self.record = record

    def __call__(self, inputs: Array) -> Array:
        self.record(inputs)
        return inputs


def build_head_model(model: Model) -> Model:
    """Return a model with the frozen backbone of `model` as features and its head as net."""
    path = find_head_path(model.net)
    if not path:
        raise InputError("`freeze` requires a net whose last module is the attribute 'head'")
    if model.auxiliary:
        return build_heads_model(model)
    head_inputs: list[Array] = []
    backbone = nnx.clone(model)
    backbone.eval()
    replace_submodule(backbone.net, path, _RecordingIdentity(head_inputs.append))
    graph, state = nnx.split(backbone)

    def compute_embeddings(state: nnx.State, inputs: Any) -> Array:
        merged = nnx.merge(graph, state, copy=True)
        with jax.default_matmul_precision("highest"):
            embeddings = merged.net(merged.prepare_net_inputs(inputs))
        if not head_inputs or head_inputs.pop() is not embeddings:
            raise InputError("`freeze` requires a net that returns the output of its head")
        return embeddings

    microbatched = model.tuning.scoring(compute_embeddings)
    compiled = partial(CachedJit(lambda state, inputs: microbatched(state, inputs)), state)

    def compute_features(jets: Jets) -> Array:
        if model.tuning.crop:
            return compiled(jets)
        return compiled(PrecomputedFeatures(backbone.features(jets)))

    return Model(Tagger(compute_features, get_submodule(model.net, path)), task=model.task)


def replace_head(model: Model, head_model: Model) -> Model:
    """Install the net of `head_model` as the head of `model`, in place, and return `model`."""
    head = get_submodule(head_model.net, ("head",) if model.auxiliary else ())
    replace_submodule(model.net, find_head_path(model.net), head)
    return model
