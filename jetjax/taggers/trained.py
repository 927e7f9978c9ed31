"""`TrainedTagger`: the callable that scores jets."""

import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jetjax._compile import CachedJit
from jetjax._kernels.batch_axes import flatten_batch_axes, restore_batch_axes
from jetjax._runtime.batching import compute, register_sample_validator
from jetjax.data.jets import Jets
from jetjax.data.nested import is_awkward
from jetjax.errors import InputError
from jetjax.taggers.auxiliary_heads import compile_auxiliary_outputs, name_auxiliary_columns
from jetjax.taggers.domain import Domain
from jetjax.taggers.input_checks import DeclaredFeatures
from jetjax.taggers.model import Model, PrecomputedFeatures
from jetjax.tasks import CalibratedClassification, Task


class TrainedTagger:
    """A pure function from `Jets` of any batch shape to each jet's prediction.

    The prediction is the signal probability for two classes, the class probabilities along a last
    axis for more, or the target for a regression. The function works under `jit`, `vmap` and
    `grad`, and can be pickled. For many jets, pass it to `jetjax.compute`. An Awkward array of
    events x jets x constituents gives one of events x jets.

    Attributes:
        model: the NNX module that holds the weights.
        task: what the outputs mean; by default the task of `model`.
        features, net: the two trained components.
        classes: the class names. Of two classes, the second is the signal.
        auxiliary_targets: the fitted targets of `predict_auxiliary`, if any.
        domain: the `radius`, `pt` range and `detectors` of the training jets, where known.
    """

    def __init__(
        self, model: Model, domain: Domain | None = None, task: Task | None = None
    ) -> None:
        model.eval()
        self.model = model
        self.features = model.features
        self.net = model.net
        self.domain = domain or Domain()
        self.task = task or model.task
        self.radius = self.domain.radius
        self.classes = self.task.classes
        graph, state = nnx.split(model)
        compute_logits = model.tuning.scoring(partial(_compute_logits, graph, self.task))
        compiled = CachedJit(lambda state, inputs: compute_logits(state, inputs))
        state = jax.tree.map(_uncommit_array, state)
        self._compute_logits = partial(compiled, state)
        self.auxiliary_targets = model.auxiliary.targets if model.auxiliary else ()
        self._auxiliary_functions = {
            flag: partial(compile_auxiliary_outputs(graph, model.tuning, flag), state)
            for flag in {target.is_per_constituent for target in self.auxiliary_targets}
        }

    def __repr__(self) -> str:
        target = ", ".join(self.classes) or getattr(self.task, "target", "")
        size = f"{type(self.net).__name__} of {self.model.count_parameters():,} parameters"
        return f"<TrainedTagger: {size}; for {target}; {self.domain}>"

    def __reduce__(self) -> tuple:
        # The standard pickler rejects lambdas, closures and JAX's transformed functions.
        graph, state = nnx.split(self.model)
        return _unpickle_tagger, (cloudpickle.dumps((graph, state, self.domain, self.task)),)

    def __deepcopy__(self, memo: dict) -> TrainedTagger:
        return _unpickle_tagger.__wrapped__(*self.__reduce__()[1])

    def __call__(self, jets: Jets) -> Float[Array, "*batch"] | Float[Array, "*batch classes"]:
        """Compute each jet's prediction.

        Args:
            jets: `Jets` of any batch shape, or an Awkward array of constituents.

        Returns:
            The predictions, with the batch shape of `jets`, and a last axis for more than two
            classes.
        """
        return compute(self, jets) if is_awkward(jets) else self.task.predict(self.logit(jets))

    def logit(self, jets: Jets) -> Float[Array, "*batch"] | Float[Array, "*batch classes"]:
        """Return the logits, which retain precision and gradient where a probability saturates.

        Args:
            jets: `Jets` of any batch shape, or an Awkward array of constituents.

        Returns:
            For two classes log(p / (1 - p)), of shape (*batch,). For more, the inputs of the
            softmax, of shape (*batch, classes). For a regression, the prediction.
        """
        if is_awkward(jets):
            return compute(self.logit, jets)
        if not isinstance(jets, Jets):
            raise InputError(
                f"a tagger takes Jets, not {type(jets).__name__}; for a Sample use "
                "jetjax.compute(tagger, sample), and for four-momenta Jets.from_p4"
            )
        register_sample_validator(self.domain.check_compute_input)
        if isinstance(self.features, DeclaredFeatures):
            register_sample_validator(self.features.check_compute_input)
        flat_jets = flatten_batch_axes(jets, jets.batch_shape)
        if self.model.tuning.crop:
            logits = self._compute_logits(flat_jets)
        else:
            # Outside the net's jit, the features reuse the executables that training compiled.
            logits = self._compute_logits(PrecomputedFeatures(self.features(flat_jets)))
        return restore_batch_axes(self.task.adjust_logits(logits, flat_jets), jets.batch_shape)

    def plain_logit(self, jets: Jets) -> Float[Array, "jets"] | Float[Array, "jets classes"]:
        """Return `logit(jets)` without microbatching, so that shapes may be symbolic for export.

        Args:
            jets: `Jets` with exactly one batch axis.

        Returns:
            Logits of shape (jets,) or (jets, classes).
        """
        return self.task.adjust_logits(self.task.logit(self.model(jets)), jets)

    @property
    def working_points(self) -> dict[float, float]:
        """The cut on `logit` for each calibrated mistag rate; empty if there is no calibration."""
        points = self.task.points if isinstance(self.task, CalibratedClassification) else ()
        return {point.mistag: point.cut for point in points}

    def apply_working_points(self, jets: Jets) -> dict[str, Any]:
        """Compute whether each jet passes each working point of a calibrated tagger.

        Args:
            jets: `Jets` of any batch shape, or an Awkward array as `jetjax.compute` takes it.

        Returns:
            Booleans with the batch shape of `jets`, under the column names of `jetjax.predict`,
            such as "pass_0.01".
        """
        if not self.working_points:
            raise InputError("this tagger has no working points; set them with jetjax.calibrate")
        return self.task.apply_working_points(self.logit(jets))

    def predict_auxiliary(self, jets: Jets) -> dict[str, Array]:
        """Compute the predictions for the auxiliary targets.

        Args:
            jets: `Jets` of any batch shape, or an Awkward array as `jetjax.compute` takes it.

        Returns:
            Arrays under the column names of `jetjax.predict`, such as "prediction_true_mass". One
            per constituent has the shape of `jets.mask`, and is 0 in the padding.
        """
        if not self.auxiliary_targets:
            raise InputError("this tagger was trained without `auxiliary_targets`")
        if not isinstance(jets, Jets):
            return compute(self.predict_auxiliary, jets)
        register_sample_validator(self.domain.check_compute_input)
        flat_jets = flatten_batch_axes(jets, jets.batch_shape)
        outputs: dict[str, Array] = {}
        for function in self._auxiliary_functions.values():
            outputs |= function(flat_jets)
        columns = name_auxiliary_columns(self.auxiliary_targets, outputs, flat_jets)
        return restore_batch_axes(columns, jets.batch_shape)

    def get_auxiliary_function(self, per_constituent: bool) -> Callable[[Jets], dict[str, Array]]:
        return self._auxiliary_functions[per_constituent]

    def of_class(self, name: str) -> TrainedTagger:
        """Return a binary tagger of one class against all others.

        Args:
            name: the class to use as the signal, one of `classes`.

        Returns:
            A `TrainedTagger` that shares this one's net.
        """
        return TrainedTagger(self.model, self.domain, self.task.of_class(name))


# coffea and dask unpickle a tagger for every chunk, and a new instance would trace its net again.
@lru_cache(8)
def _unpickle_tagger(content: bytes) -> TrainedTagger:
    graph, state, domain, task = pickle.loads(content)
    return TrainedTagger(nnx.merge(graph, state), domain, task)


def _compute_logits(graph: nnx.GraphDef, task: Task, state: nnx.State, inputs: Any) -> Array:
    # Scores must not depend on the device, and accelerators reduce matmul precision by default.
    with jax.default_matmul_precision("highest"):
        return task.logit(nnx.merge(graph, state, copy=True)(inputs))


def _uncommit_array(array: Any) -> Array:
    """Return a copy that is not committed to a device, so that it follows the jets' device."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    if isinstance(array, jax.core.Tracer) or is_key:
        return array
    with jax.ensure_compile_time_eval():
        return jnp.asarray(np.asarray(array))
