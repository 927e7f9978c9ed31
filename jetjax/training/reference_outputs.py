"""Outputs of custom code on fixed inputs, by which a repeated `train` detects changed code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jetjax.augment import augment_batch
from jetjax.data.blocks import get_bucket_size
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.taggers.model import Model
from jetjax.taggers.probes import (
    ReferenceOutputs,
    flatten_to_rows,
    record_features,
    select_probe_rows,
)
from jetjax.training.batches import Batch
from jetjax.training.fitting import TrainingConfig
from jetjax.training.losses import BatchLoss
from jetjax.training.training_data import TrainingData

_PROBED_STEPS = np.array([0, 1, 2, 10, 30, 100, 300, 1000, 3000, 10**4, 10**5], np.int32)


def probe_custom_code(config: TrainingConfig, data: TrainingData) -> ReferenceOutputs:
    """Record the outputs of each custom part of `config`; nothing if it has none."""
    tagger, is_custom = config.tagger, config.tagger.name is None
    if not (is_custom or config.optimizer or config.loss):
        return {}
    model = Model(tagger, seed=config.settings.seed, task=data.task)
    probe = data.sample[select_probe_rows(data.sample)].in_memory()
    outputs = _probe_model(model, probe) if is_custom else {}
    if tagger.augment:
        outputs |= _probe_augmentation(tagger.augment, probe)
    if config.loss:
        outputs |= _probe_loss(config.loss, model, probe)
    if is_custom or config.optimizer:
        outputs |= _probe_optimizer(config.get_optimizer(), model)
    return outputs


def _probe_model(model: Model, probe: Sample) -> ReferenceOutputs:
    """Record the features, and the outputs with the initial weights in training mode."""
    model = nnx.clone(model)
    outputs = record_features(model.features, probe)
    model.train()
    with jax.default_matmul_precision("highest"):
        return outputs | {
            "model": flatten_to_rows(nnx.jit(Model.__call__)(model, _pad_probe(probe)))
        }


def _probe_augmentation(augment: Callable[[Jets, Any], Jets], probe: Sample) -> ReferenceOutputs:
    """Record the summed magnitude of each field of each jet, augmented with a fixed key."""

    def summarize_fields(jets: Jets) -> Any:
        jets = augment_batch(augment, jets, jax.random.key(0), jnp.arange(len(jets))).cleaned()
        return [abs(x * 1.0).reshape(len(x), -1).sum(axis=1) for x in jax.tree.leaves(jets)]

    return {"augment": flatten_to_rows(jax.jit(summarize_fields)(_pad_probe(probe)))}


def _probe_loss(loss: BatchLoss, model: Model, probe: Sample) -> ReferenceOutputs:
    """Record the loss of synthetic outputs at several scales."""
    shape = nnx.eval_shape(Model.__call__, model, _pad_probe(probe)).shape
    rows = np.arange(len(probe))
    batch = Batch(None, loss.build_labels(model.task, probe), np.ones(len(rows), "f"), rows, rows)
    compute_loss = jax.jit(lambda outputs: loss.compute(outputs, batch))
    values = [compute_loss(scale * _make_sine_wave(shape)) for scale in (0.3, 1, 5)]
    return {"loss": flatten_to_rows(np.array([values]))}


def _probe_optimizer(optimizer: optax.GradientTransformation, model: Model) -> ReferenceOutputs:
    """Record the norms of the updates for synthetic gradients, at steps that are far apart."""
    params = nnx.state(model, nnx.Param)
    params = jax.tree.map(lambda x: _make_sine_wave(x.shape).astype(x.dtype), params)

    def apply_update(state: Any, step_and_scale: Any) -> tuple[Any, jax.Array]:
        step, scale = step_and_scale
        state = jax.tree.map(lambda x: step if (x.shape, x.dtype) == ((), "int32") else x, state)
        gradients = jax.tree.map(lambda x: scale * jnp.cos(x + scale), params)
        updates, state = optimizer.update(gradients, state, params)
        return state, optax.tree.norm(updates)

    scales = np.resize(np.array([1, -0.01, 100, -1e-4], np.float32), len(_PROBED_STEPS))
    _, norms = jax.lax.scan(apply_update, optimizer.init(params), (_PROBED_STEPS, scales))
    return {"optimiser": flatten_to_rows(norms[None])}


def _pad_probe(probe: Sample) -> Jets:
    return probe.padded(get_bucket_size(probe.sizes.max(), buckets_per_octave=4, min_length=32))


def _make_sine_wave(shape: tuple[int, ...]) -> np.ndarray:
    return np.sin(1 + np.arange(np.prod(shape, dtype=int), dtype=np.float32)).reshape(shape)
