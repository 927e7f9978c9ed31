"""The named optimizers, and a learning rate schedule and weight decay for any Optax optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jetjax.settings import Settings

# `add_schedule_and_weight_decay` adds the weight decay, and the lookahead of "ranger".
_OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "adamw": optax.adam,
    "lion": partial(optax.lion, weight_decay=0.0),
    # Updates of the same size as Adam's, so that both take the same rate (arXiv:2502.16982).
    "muon": partial(optax.contrib.muon, consistent_rms=0.2),
    "ranger": partial(optax.radam, b1=0.95, eps=1e-5),
}
_LOOKAHEAD_PERIOD, _LOOKAHEAD_STEP_SIZE = 6, 0.5
_DECAY_FRACTION, _FINAL_DECAY_FACTOR = 0.3, 0.01  # of the schedule "flat-decay"


class LookaheadState(NamedTuple):
    """The number of steps so far, and the sum of the updates of the current period."""

    step: jax.Array
    displacement: Any


def create_named_optimizer(
    name: str, max_gradient_norm: float | None, learning_rate: float
) -> optax.GradientTransformation:
    """Return the optimizer `name`, on gradients that are clipped if `max_gradient_norm` is set."""
    clipping = [optax.clip_by_global_norm(max_gradient_norm)] if max_gradient_norm else []
    return optax.chain(*clipping, _OPTIMIZERS[name](learning_rate))


def add_schedule_and_weight_decay(
    optimizer: optax.GradientTransformation, settings: Settings, steps_per_epoch: int
) -> optax.GradientTransformation:
    """Apply both to the updates of `optimizer`, as AdamW does."""
    stages = []
    if settings.weight_decay:
        # Biases and normalization scales, which have one axis, do not decay.
        stages.append(
            optax.add_decayed_weights(
                -settings.learning_rate * settings.weight_decay,
                mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
            )
        )
    if schedule := create_relative_schedule(settings, steps_per_epoch):
        stages.append(optax.scale_by_schedule(schedule))
    if settings.optimizer == "ranger":
        stages.append(_create_lookahead())
    return optax.chain(optimizer, *stages) if stages else optimizer


def create_relative_schedule(settings: Settings, steps_per_epoch: int) -> optax.Schedule | None:
    """Return the factor on the learning rate as a function of the step; None if it is always 1."""
    if settings.schedule == "constant" and not settings.warmup:
        return None
    step_count = settings.epochs * steps_per_epoch
    warmup = min(round(settings.warmup * steps_per_epoch), step_count - 1)
    end_value = 0.0 if settings.schedule == "cosine" else 1.0
    schedule = optax.warmup_cosine_decay_schedule(
        1 / (warmup + 1), 1.0, warmup, step_count, end_value
    )
    if settings.schedule != "flat-decay":
        return schedule
    decay_count = max(1, round(_DECAY_FRACTION * step_count))
    decay = optax.exponential_decay(1.0, decay_count, _FINAL_DECAY_FACTOR, step_count - decay_count)
    return lambda step: schedule(step) * decay(step)


def _create_lookahead() -> optax.GradientTransformation:
    """Retract part of the summed updates at the end of each period (arXiv:1907.08610).

    `optax.lookahead` would require a second set of parameters in the model.
    """

    def init(params: Any) -> LookaheadState:
        return LookaheadState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))

    def update(updates: Any, state: LookaheadState, params: Any = None) -> tuple[Any, Any]:
        ends_period = (state.step + 1) % _LOOKAHEAD_PERIOD == 0
        total = optax.tree.add(state.displacement, updates)
        updates = jax.tree.map(
            lambda x, y: jnp.where(ends_period, x - (1 - _LOOKAHEAD_STEP_SIZE) * y, x),
            updates,
            total,
        )
        displacement = jax.tree.map(lambda x: jnp.where(ends_period, 0, x), total)
        return updates, LookaheadState(state.step + 1, displacement)

    return optax.GradientTransformation(init, update)
