"""`Tagger`: the definition of a tagger's features, net and training defaults."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import optax
from flax import nnx
from jax import Array

from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.tasks.auxiliary import AuxiliaryTarget

# The training defaults of the particle-level taggers, which `experiments/recipes.py` selects.
COSINE_RECIPE: dict[str, Any] = {"epochs": 30, "schedule": "cosine", "weight_decay": 0.1}


@dataclass(frozen=True)
class Tagger:
    """The definition of a tagger: its features, its net and its training defaults.

    It can be pickled, even if it holds lambdas or closures.

    Attributes:
        features: a function from `Jets` with one batch axis to an array, or a pytree of arrays,
            with that axis first. If it is an `nnx.Module`, its parameters are trained too.
        net: an `nnx.Module` from the features to logits, or a function that builds one from
            `nnx.Rngs`, so that the seed determines its initial weights. Per jet it returns one
            logit, or two of which the second is the signal's; or one logit per class; or one
            regression output. A final `head` with two outputs is resized to fit the task.
            It may instead return a dict, with these as "logits" and each auxiliary target by name.
        standardize: whether to shift and scale each scalar or fixed-length vector feature to zero
            mean and unit variance over the training jets.
        optimizer: a function from the learning rate to an Optax optimizer.
        learning_rate, batch_size, epochs, patience: defaults for `train`.
        inputs: a description of the features, which a net-only export embeds.
        name, options: the arguments of `named_tagger`, for a built-in tagger.
        tuning: performance settings. They do not change the results.
        augment: a function from `Jets` and a random key to `Jets` of the same shape, which `train`
            applies to each training batch.
        bfloat16: whether `train` computes in bfloat16 by default, on a GPU that supports it.
        constituent_order: for features that reorder the constituents, and may then truncate them,
            a function from `Jets` to that permutation, of shape (jets, slots). It restores the
            order of per-constituent outputs.
        schedule, weight_decay: defaults for `train`, unless it is given an Optax optimizer.
        auxiliary_targets: the fitted targets, which `train` sets from its argument of this name.
    """

    features: Callable[[Jets], Any]
    net: nnx.Module | Callable[[nnx.Rngs], nnx.Module]
    standardize: bool = True
    optimizer: Callable[[float], optax.GradientTransformation] = optax.adam
    learning_rate: float = 1e-3
    batch_size: int = 256
    epochs: int = 200
    patience: int = 10
    inputs: str = ""
    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    tuning: Tuning = Tuning()  # noqa: RUF009
    augment: Callable[[Jets, Array], Jets] | None = None
    bfloat16: bool = False
    constituent_order: Callable[[Jets], Array] | None = None
    schedule: str = "constant"
    weight_decay: float = 0.0
    auxiliary_targets: tuple[AuxiliaryTarget, ...] = ()

    def __getstate__(self) -> bytes:
        # The standard pickler rejects lambdas, closures and JAX's transformed functions.
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def create_clipped_adamw(learning_rate: float) -> optax.GradientTransformation:
    """Return AdamW on gradients that are clipped to a global norm of 1."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))
