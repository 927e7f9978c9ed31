"""The cases of `check`: every feature and tagger, as programs that compile for any device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import prod
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jetjax import features, kinematics
from jetjax.data.columns import PerJet
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.data.synthetic import make_synthetic_jets
from jetjax.taggers import TAGGERS, Tagger, get_option_names, named_tagger
from jetjax.taggers.model import Model
from jetjax.taggers.trained import TrainedTagger
from jetjax.training.batches import BatchLoader
from jetjax.training.dispatch import Dispatcher
from jetjax.training.losses import Labels
from jetjax.training.steps import build_algorithm

Devices = Sequence[jax.Device]
Variant = Literal["reference", "default", "bfloat16", "highest"]

_JET_COUNT = 16
_TRAINING_JET_COUNT = 8  # each jet takes a training step of its own
_ACCELERATOR_COPY_COUNT = 128  # copies of each jet, so that a batch spans many thread blocks

_DENSE_TAGGERS = "nbody", "tjet", "efp"
_ONE_TAGGER_PER_ARCHITECTURE = "cnn", "2pcnn", "pfn", "transformer", "particlenet", "part", "lgatr"
# More layers would repeat the same kernels.
_SHALLOW_OPTIONS: dict[str, dict] = {
    "part": {"layers": 2, "readouts": 1},
    "particlenet": {"convolutions": [[64] * 3, [128] * 2]},
}
# Clustering selects its kernel by the padded length, so these features run at a second one.
_EXTRA_PADDED_LENGTHS = {"nbody_basis": 128, "inclusive_jets": 320}
_SPECTRAL_REFERENCE_JET = Jets.from_ptetaphim(np.float32([60, 30, 10]), [0.0, 0.3, -0.1], 0.0)


def _stack_tree(jets: Jets) -> Array:
    """Stack the fields of the kT tree, and pT, which gives the case a nonzero gradient."""
    columns = *features.cluster(jets), kinematics.pt(jets.cleaned().p4)
    return jnp.stack(columns, axis=-1, dtype=jets.p4.dtype)


FEATURES: dict[str, Callable[[Jets], Any]] = {
    "cluster": _stack_tree,
    "nbody_basis": partial(features.nbody_basis, m=4),
    "nsubjettiness": partial(features.nsubjettiness, n=2, axes="wta"),
    "exclusive_subjets": lambda jets: features.exclusive_subjets(jets, 2, "antikt").p4,
    "inclusive_jets": lambda jets: features.inclusive_jets(jets, 0.3, "ca", 30.0, 3, True).pt,
    "soft_drop": lambda jets: features.soft_drop(jets).mass,
    "trim": lambda jets: features.trim(jets).pt,
    "filter": lambda jets: features.filter(jets, 0.1).pt,
    "lund_image": partial(features.lund_image, pixels=8, smoothing=1.0),
    "lund_tree": lambda jets: jnp.stack(features.lund_tree(jets)[:5], axis=-1),
    "merging_scales": partial(features.merging_scales, algorithm="durham", normalize=True),
    "spectral_emd": lambda jets: features.spectral_emd(jets, _SPECTRAL_REFERENCE_JET),
    "telescoping": features.telescoping,
    "correlators": lambda jets: jnp.stack(features.correlators(jets), axis=-1),
    "d2": features.d2,
    "efps": partial(features.efps, degree=3),
    "eec": partial(features.eec, smoothing=0.3),
    "e3c": partial(features.e3c, smoothing=0.3),
    "angularity": features.angularity,
    "jet_charge": features.jet_charge,
    "image": partial(features.image, pixels=8, radius=0.8, align=True, smoothing=1.0),
    "cloud": lambda jets: features.cloud(jets, order="fastjet").values,
    "pairs": lambda jets: features.pairs(jets, 4, features.pair_delta_r).values,
}
# Unlike the others, these have nested loops of dynamic length on an accelerator.
_NESTED_LOOP_FEATURES = {"n3": features.n3}


class Outputs(NamedTuple):
    """Values and gradients, with one row per jet, or per copy of a jet."""

    values: np.ndarray
    gradients: np.ndarray


class Program(NamedTuple):
    """A case, built for specific devices.

    Attributes:
        function: the jitted function.
        make_arguments: maps the case's jets to the arguments of `function`.
        compute_outputs: maps the compiled function and its arguments to `Outputs`.
        batch_size: the number of jets that one call processes.
    """

    function: Any
    make_arguments: Callable[[Jets], tuple]
    compute_outputs: Callable[[Callable, tuple], Outputs]
    batch_size: int


class CheckCase(NamedTuple):
    """A feature, or a tagger's scoring or training, and the shape of its synthetic jets."""

    kind: Literal["feature", "scoring", "training"]
    name: str
    build_program: Callable[[Devices, Variant], Program]
    jet_count: int = _JET_COUNT
    padded_length: int = 40

    def make_jets(self) -> Jets:
        return make_synthetic_jets(self.jet_count, self.padded_length)


def iterate_cases() -> Iterator[CheckCase]:
    """Yield every case, starting with those that take longest to compile."""
    for name in reversed(TAGGERS):
        tagger = build_default_tagger(name, **_SHALLOW_OPTIONS.get(name, {}))
        get_model = cache(partial(build_random_model, tagger))
        is_dense = name in _DENSE_TAGGERS  # its features have cases of their own
        if is_dense or name in _ONE_TAGGER_PER_ARCHITECTURE:
            build_program = partial(_build_training_program, get_model, is_dense)
            yield CheckCase("training", name, build_program, _TRAINING_JET_COUNT)
        if not is_dense:
            yield CheckCase("scoring", name, partial(_build_scoring_program, get_model))
    for name, feature in (FEATURES | _NESTED_LOOP_FEATURES).items():
        case = CheckCase("feature", name, partial(_build_gradient_program, feature))
        yield case
        if name in _EXTRA_PADDED_LENGTHS:
            yield case._replace(padded_length=_EXTRA_PADDED_LENGTHS[name])


def build_random_model(tagger: Tagger) -> Model:
    """Build a model with seeded random weights that preserve the scale of each layer's input."""
    model, generator = Model.create_abstract(tagger), np.random.default_rng(0)
    for name, variable in model.get_variables().items():
        mean = 1 if name.endswith(("scale", "var")) else 0
        std = prod(variable.shape[:-1]) ** -0.5 if len(variable.shape) > 1 else 0.1
        variable.set_value(generator.normal(mean, std, variable.shape).astype(variable.dtype))
    return model


def build_default_tagger(name: str, **options: Any) -> Tagger:
    """Build the named tagger, with a jet radius of 0.8 if it needs one."""
    if "radius" in get_option_names(name):
        options = {"radius": 0.8} | options
    return named_tagger(name, **options)


def _build_scoring_program(
    get_model: Callable[[], Model], devices: Devices, variant: Variant
) -> Program:
    graph, state = nnx.split(get_model())

    def compute_logit(jets: Jets, state: nnx.State) -> Array:
        return TrainedTagger(nnx.merge(graph, state, copy=True)).logit(jets)

    return _build_gradient_program(compute_logit, devices, variant, state)


def _build_gradient_program(
    function: Callable[..., Array], devices: Devices, variant: Variant, *extra_arguments: Any
) -> Program:
    """Evaluate `function`, and one VJP in each constituent's ln pT, rapidity and azimuth."""

    def compute_values_and_gradients(jets: Jets, *extra_arguments: Any) -> tuple[Array, Array]:
        def apply_to_shifted(shifts: Array) -> Array:
            return function(jets.shifted(*jnp.unstack(shifts, axis=1)), *extra_arguments)

        shifts = jnp.zeros((len(jets), 3, jets.slots), jets.p4.dtype)
        values, pullback = jax.vjp(apply_to_shifted, shifts)
        cotangent = np.cos(np.arange(values[0].size, dtype=values.dtype)).reshape(values.shape[1:])
        (gradients,) = pullback(jnp.broadcast_to(cotangent, values.shape))
        if variant != "reference":
            # Without differentiation, a function with a custom derivative runs other code.
            values = function(jets, *extra_arguments)
        return values, gradients

    def make_arguments(jets: Jets) -> tuple:
        copies = jets[np.arange(batch_size) % len(jets)]
        return jax.device_put((copies, *extra_arguments), devices[0])

    def compute_outputs(executable: Callable, arguments: tuple) -> Outputs:
        return Outputs(*jax.device_get(executable(*arguments)))

    batch_size = _JET_COUNT * (1 if devices[0].platform == "cpu" else _ACCELERATOR_COPY_COUNT)
    jitted = jax.jit(compute_values_and_gradients)
    return Program(jitted, make_arguments, compute_outputs, batch_size)


def _build_training_program(
    get_model: Callable[[], Model], is_dense: bool, devices: Devices, variant: Variant
) -> Program:
    """Take one step per jet, with only that jet weighted, to obtain its loss and its gradient.

    The optimizer is SGD, because Adam would turn a gradient that is only rounding into a full step.
    """
    model, batch_size = get_model(), _TRAINING_JET_COUNT
    algorithm = build_algorithm(
        model, optax.sgd(batch_size), batch_size, bfloat16=variant == "bfloat16"
    )
    initial_state = jax.device_get(algorithm.init())
    # With two batches the program has the loop that `train` runs; only the first is used. The
    # reference has no loop, in which XLA's CPU convolution is very slow.
    stack_size = 1 if variant == "reference" else 2

    def make_arguments(jets: Jets) -> tuple:
        values = None
        if is_dense:
            # Stand-in features of order 1, which depend smoothly on the jets.
            frequencies = np.linspace(1, 8, jax.eval_shape(model.features, jets).shape[1])
            values = np.sin(np.outer(jets.phi, frequencies), dtype=np.float32)
        labels = Labels((np.arange(batch_size) % 3 > 0).astype(np.int32), PerJet(), {})
        loader = BatchLoader(
            Sample(jets), batch_size, labels=labels, features=values, device_count=len(devices)
        )
        ((batch, _),) = loader.iterate(seed=0)
        batches = jax.tree.map(lambda x: x[:, None].repeat(stack_size, axis=1), batch)
        return initial_state, batches, np.int32(1)

    def compute_outputs(executable: Callable, arguments: tuple) -> Outputs:
        state, batches, step_count = arguments
        losses, updates = [], []
        for row in range(batch_size):
            weighted = batches._replace(weights=(batches.rows == row).astype(np.float32))
            updated, loss = jax.device_get(executable(state, weighted, step_count))
            update = jax.tree.map(np.subtract, updated.weights.params, state.weights.params)
            losses.append(loss)
            updates.append(np.concatenate(jax.tree.leaves(update), axis=None))
        return Outputs(np.stack(losses), np.stack(updates))

    train_steps = Dispatcher(algorithm, devices).train
    return Program(train_steps, make_arguments, compute_outputs, batch_size)
