"""Training as pure functions over named state, for one device's shard of a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from jetjax._compile import target_platform
from jetjax._kernels.slicing import Tuning
from jetjax.augment import augment_batch
from jetjax.data.jets import Jets
from jetjax.taggers.auxiliary_heads import get_main_output
from jetjax.taggers.model import TRANSIENT, Model
from jetjax.training.batches import Batch
from jetjax.training.losses import BatchLoss, get_task_loss

DEVICE_AXIS = "devices"


class Weights(NamedTuple):
    """A model's parameters, and its other persistent state, such as batch statistics."""

    params: Any
    buffers: Any


class TrainState(NamedTuple):
    """Everything that a step changes. The field names are checkpoint keys."""

    weights: Weights
    optimizer: optax.OptState
    step: Any


class Evaluation(NamedTuple):
    """The summed loss of a whole batch, and the logits and sample row of each of its rows."""

    loss: Array
    logits: Any
    rows: Array


class Algorithm(NamedTuple):
    """The pure functions that train one model. They run under a `pmap` over `DEVICE_AXIS`.

    Attributes:
        init: returns the state before the first step.
        step: maps the state and a batch to the next state and the batch's summed loss.
        evaluate: maps the weights and a batch to an `Evaluation`, in inference mode.
    """

    init: Callable[[], TrainState]
    step: Callable[[TrainState, Batch], tuple[TrainState, Array]]
    evaluate: Callable[[Weights, Batch], Evaluation]
    tuning: Tuning


def build_algorithm(
    model: Model,
    optimizer: optax.GradientTransformation,
    batch_size: int,
    loss: BatchLoss | None = None,
    *,
    seed: int = 0,
    augment: Callable[[Jets, Array], Jets] | None = None,
    freeze_statistics: bool = False,
    bfloat16: bool = False,
) -> Algorithm:
    """Return the functions that train `model` from its current weights, which they do not modify.

    Args:
        batch_size: the number of rows of a batch, over all devices.
        loss: by default, that of the model's task.
        seed: with the step, it determines the dropout masks and the augmentation.
        freeze_statistics: normalize with the running batch statistics, and do not update them.
        bfloat16: compute the hidden layers of a training step in bfloat16.
    """
    batch_loss = loss or get_task_loss(model.task)
    inference_model, training_model = nnx.clone(model), nnx.clone(model)
    inference_model.eval()
    training_model.train()
    training_model = nnx.view(
        training_model,
        use_running_average=freeze_statistics,
        compute_dtype=jnp.bfloat16 if bfloat16 else None,
        raise_if_not_found=False,
    )
    apply_training, apply_inference = _make_pure(training_model), _make_pure(inference_model)

    def select_tuning(weights: Weights, inputs: Any) -> Tuning:
        return model.tuning.on(
            target_platform.value, lambda x: apply_inference(weights, x)[0], inputs
        )

    def compute_loss(outputs: Any, batch: Batch) -> Array:
        """Return this device's term of the batch's summed loss."""
        batch = batch._replace(jets=None)
        if batch_loss.is_separable:
            return batch_loss.compute(outputs, batch)
        outputs, batch = _gather_rows((outputs, batch))
        order = jnp.argsort(batch.indices)[:batch_size]
        whole_batch = jax.tree.map(lambda x: x[order], (outputs, batch))
        return batch_loss.compute(*whole_batch) / lax.axis_size(DEVICE_AXIS)

    def compute_gradients(weights: Weights, batch: Batch, key: Array) -> tuple[Array, Any, Any]:
        """Return this device's term of the summed loss, its gradient, and the new buffers."""
        params, buffers = weights
        tuning = select_tuning(weights, batch.jets)
        if training_model.uses_batch_statistics:
            tuning = Tuning()

        def compute_batch_loss(params: Any, batch: Batch, tuning: Tuning, **options: Any) -> Any:
            apply_model = partial(apply_training, Weights(params, buffers), key=key)
            outputs, new_buffers = _apply_to_batch(apply_model, batch, tuning, **options)
            return compute_loss(outputs, batch), new_buffers or buffers

        differentiate = jax.value_and_grad(compute_batch_loss, has_aux=True)
        if not (tuning.slice_jets and batch_loss.is_separable):
            (value, new_buffers), gradients = differentiate(params, batch, tuning)
            return value, gradients, new_buffers

        def add_microbatch(total: Any, jets: Any, rows: tuple[Batch, Array]) -> Any:
            microbatch = rows[0]._replace(jets=jets, rows=jnp.where(rows[1], rows[0].rows, -1))
            (value, _), gradients = differentiate(params, microbatch, Tuning(), axis_name=None)
            return jax.tree.map(lambda x, y: x + y.astype(x.dtype), total, (value, gradients))

        # Each microbatch is differentiated while its activations are in the cache.
        zeros = jnp.zeros((), jnp.float32), jax.tree.map(jnp.zeros_like, params)
        rows = batch._replace(jets=None), batch.is_real
        padding = batch.is_real, _get_sharded_axis()
        return *tuning.fold(add_microbatch, zeros, batch.jets, rows, *padding), buffers

    def init() -> TrainState:
        weights = _get_weights(model)
        return TrainState(weights, optimizer.init(weights.params), jnp.zeros((), jnp.int32))

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        if augment:
            key, augment_key = jax.random.split(key)
            batch = batch._replace(
                jets=augment_batch(augment, batch.jets, augment_key, batch.indices)
            )
        value, gradients, buffers = compute_gradients(state.weights, batch, key)
        value, gradients, jet_count = _sum_over_devices((value, gradients, batch.is_real.sum()))
        gradients = jax.tree.map(lambda x: x * (1 / jet_count).astype(x.dtype), gradients)
        params = state.weights.params
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
        if lax.axis_size(DEVICE_AXIS) > 1:  # a custom layer may have updated them from its shard
            buffers = jax.tree.map(lambda x: lax.pmean(x, DEVICE_AXIS).astype(x.dtype), buffers)
        weights = Weights(optax.apply_updates(params, updates), buffers)
        return TrainState(weights, optimizer_state, state.step + 1), value.astype(jnp.float32)

    def evaluate(weights: Weights, batch: Batch) -> Evaluation:
        tuning = select_tuning(weights, batch.jets)
        outputs, _ = _apply_to_batch(partial(apply_inference, weights), batch, tuning)
        logits, rows = _gather_rows((model.task.logit(get_main_output(outputs)), batch.rows))
        return Evaluation(_sum_over_devices(compute_loss(outputs, batch)), logits, rows)

    return Algorithm(init, step, evaluate, model.tuning)


def _get_weights(model: Model) -> Weights:
    params, _, buffers = nnx.state(model, nnx.Param, TRANSIENT, ...)
    return Weights(params, buffers)


def _make_pure(model: Model) -> Callable[..., tuple[Any, Any]]:
    """Return `apply(weights, inputs, **options)`, which gives the outputs and the new buffers."""
    graph, transient = nnx.graphdef(model), nnx.state(model, TRANSIENT)

    def apply_model(weights: Weights, inputs: Any, **options: Any) -> tuple[Any, Any]:
        merged = nnx.merge(graph, *weights, transient, copy=True)
        outputs = merged(inputs, **options, auxiliary=True)
        if merged.auxiliary:
            outputs = merged.auxiliary.reduce_to_losses(outputs, inputs)
        return outputs, _get_weights(merged).buffers

    return apply_model


def _apply_to_batch(
    apply_model: Callable[..., Any], batch: Batch, tuning: Tuning, axis_name: Any = DEVICE_AXIS
) -> tuple[Any, Any]:
    """Return the outputs, and the new buffers unless `tuning` splits the batch."""
    rows = {"row_indices": batch.indices, "row_mask": batch.is_real}
    axis_name = axis_name and _get_sharded_axis()
    if not tuning.slice_jets:
        return apply_model(batch.jets, **rows, axis_name=axis_name)
    arguments = batch.jets, rows, batch.is_real, axis_name
    return tuning.map(lambda jets, rows: apply_model(jets, **rows)[0], *arguments), None


def _get_sharded_axis() -> str | None:
    return DEVICE_AXIS if lax.axis_size(DEVICE_AXIS) > 1 else None


def _sum_over_devices[Tree](tree: Tree) -> Tree:
    return lax.psum(tree, DEVICE_AXIS) if lax.axis_size(DEVICE_AXIS) > 1 else tree


def _gather_rows[Tree](tree: Tree) -> Tree:
    return lax.all_gather(tree, DEVICE_AXIS, tiled=True) if lax.axis_size(DEVICE_AXIS) > 1 else tree
