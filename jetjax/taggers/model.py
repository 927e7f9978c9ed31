"""`Model`: a tagger's features, standardization and net in one module."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jetjax._compile import CachedJit, jax_compat
from jetjax._kernels.partition import Partition, clear_padding_rows, fill_padding_rows
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.nets.batch_context import BatchContext
from jetjax.nets.dropout import JetCounter
from jetjax.nets.heads import find_output_layer_path, get_submodule, resize_output_layer
from jetjax.nets.normalization import substitute_batch_norms
from jetjax.taggers.auxiliary_heads import AuxiliaryHeads, Outputs, get_main_output
from jetjax.taggers.tagger import Tagger
from jetjax.tasks import BinaryClassification, Task

TRANSIENT = (nnx.RngState, JetCounter)  # the random state, which is never saved


class Scale(msgspec.Struct, frozen=True):
    """The mean and standard deviation of each column of one feature array."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_values(cls, values: np.ndarray) -> Scale:
        """Return the statistics of `values` over its first axis."""
        columns = values.reshape(len(values), -1)
        mean = columns.mean(axis=0, dtype=float)
        std = columns.std(axis=0, dtype=float)
        # The deviation of a constant feature is rounding noise, which division would amplify.
        std[std <= 1e-6 * abs(mean)] = 1
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    def __call__(self, values: Array) -> Array:
        shape = (1, *values.shape[1:])
        mean = np.array(self.mean, values.dtype).reshape(shape)
        std = np.array(self.std, values.dtype).reshape(shape)
        return (values - mean) / std


# One entry per leaf of the features' pytree; None for a leaf that is not standardized.
Scaling = tuple[Scale | None, ...]


class PrecomputedFeatures(NamedTuple):
    """Marks `values` as the result of a model's features, which may be `Jets` like its input."""

    values: Any


class Model(nnx.Module):
    """A tagger's features, standardization and net, with the output layer that `task` needs.

    Attributes:
        tagger_name, options: the name of a built-in tagger, and its (option, value) pairs.
        auxiliary: the auxiliary targets and their heads, or None.
        repeats_features: whether the features are applied to their own result. Only runs that
            jetjax 0.2.0 trained that way set it; see `probes.verify_tagger`.
    """

    def __init__(
        self, tagger: Tagger, scaling: Scaling = (), seed: int | Array = 0, task: Task | None = None
    ) -> None:
        features = tagger.features
        rngs = nnx.Rngs(seed)
        self.task = nnx.static(task or BinaryClassification())
        # Modules are cloned so that training does not mutate the caller's.
        is_module = isinstance(features, nnx.Module)
        self.features = substitute_batch_norms(nnx.clone(features)) if is_module else features
        net = nnx.clone(tagger.net) if isinstance(tagger.net, nnx.Module) else tagger.net(rngs)
        net = resize_output_layer(net, self.task.output_sizes[0], rngs)
        self.net: Callable[[Any], Array] = substitute_batch_norms(net)
        targets, order = tagger.auxiliary_targets, tagger.constituent_order
        self.auxiliary = AuxiliaryHeads(targets, order, rngs=rngs) if targets else None
        self.tagger_name = tagger.name
        self.options = nnx.static(tuple(tagger.options.items()) if tagger.name else ())
        self.scaling = nnx.static(scaling)
        self.tuning = nnx.static(tagger.tuning)
        self.repeats_features = False

    @classmethod
    def initialize_compiled(cls, tagger: Tagger, scaling: Scaling, seed: int, task: Task) -> Self:
        """Build the model with one compilation, where the constructor takes one per layer.

        The net must be constructible under `jit`.
        """
        graphs = []

        def initialize_state(key: Array) -> nnx.State:
            graph, state = nnx.split(cls(tagger, scaling, key, task))
            graphs.append(graph)
            return state

        state = CachedJit(initialize_state, options=jax_compat.UNOPTIMIZED_OPTIONS)(
            jax.random.key(seed)
        )
        return nnx.merge(graphs[0], state)

    @classmethod
    def create_abstract(
        cls, tagger: Tagger, scaling: Scaling = (), task: Task | None = None
    ) -> Self:
        """Build the model with abstract weights for `load_weights`. Initializing takes seconds."""
        model = nnx.eval_shape(lambda: cls(tagger, scaling, task=task))
        generator = np.random.default_rng(0)

        def create_random_state(leaf: jax.ShapeDtypeStruct) -> Any:
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.split(jax.random.key(generator.integers(2**31)), leaf.shape)
            return np.asarray(generator.integers(2**31, size=leaf.shape), leaf.dtype)

        nnx.update(model, jax.tree.map(create_random_state, nnx.state(model, TRANSIENT)))
        return model

    def set_view(self, compute_dtype: DTypeLike | None = None) -> None:
        """Apply the arguments of `nnx.view`.

        Args:
            compute_dtype: the dtype in which the net's linear layers compute, except the last.
                Their weights remain float32.
        """
        if compute_dtype is not None:
            output_layer = get_submodule(self.net, find_output_layer_path(self.net) or ())
            for _, layer in nnx.iter_graph(self.net):
                if isinstance(layer, nnx.Linear) and layer is not output_layer:
                    layer.dtype = compute_dtype

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether, in the current mode, a jet's outputs depend on the other jets of its batch."""
        return _uses_batch_statistics(self)

    def __call__(
        self,
        inputs: Any,
        *,
        key: Array | None = None,
        row_indices: Int[Array, "jets"] | None = None,
        row_mask: Bool[Array, "jets"] | None = None,
        axis_name: str | None = None,
        auxiliary: bool = False,
    ) -> Any:
        """Compute the net's outputs for a batch, by bucket if the jets have `buckets`.

        Args:
            inputs: as for `prepare_net_inputs`.
            key: seeds the dropout masks, for a step that does not keep the layers' random state.
            row_indices: each row's index in the global batch, on which its dropout masks depend.
            row_mask: false for padding rows, which batch statistics exclude and whose outputs are
                arbitrary. By default the jets without constituents are padding.
            axis_name: the mapped axis over which the batch is sharded, if any.
            auxiliary: if the model has auxiliary targets, return `Outputs`, which include theirs.

        Returns:
            The outputs of each row, of shape (jets,) or (jets, outputs). They are NaN for a jet
            that does not fit its bucket.
        """
        jet_count = jax.tree.leaves(inputs)[0].shape[0]
        if row_indices is None:
            row_indices = jnp.arange(jet_count)
        seed = None if key is None else self._reseed_layers(key, row_indices[0])
        accepts_buckets = getattr(self.net, "accepts_buckets", False)
        is_jets = isinstance(inputs, Jets)
        has_padding_rows = row_mask is not None or (is_jets and bool(inputs.buckets))
        if row_mask is None:
            row_mask = inputs.mask.any(axis=1) if is_jets else jnp.ones(jet_count, bool)

        def call_net(model: Model, net_inputs: Any, buckets: list[Any]) -> Any:
            row_count = sum(jax.tree.leaves(bucket)[0].shape[0] for bucket in buckets)
            if not (auxiliary and model.auxiliary):
                return self._validate_outputs(get_main_output(model.net(net_inputs)), row_count)
            slots = inputs.slots if is_jets else None
            main, others = model.auxiliary(model.net, net_inputs, buckets, slots)
            return Outputs(self._validate_outputs(main, row_count), others)

        def apply_to_bucket(model: Model, bucket: Any) -> Any:
            return call_net(model, model.prepare_net_inputs(bucket), [bucket])

        def apply_net(buckets: list[Any], row_indices: Array, row_mask: Array) -> Any:
            context = BatchContext(row_indices, row_mask, seed, axis_name)
            if not accepts_buckets:
                outputs = self._map_buckets(apply_to_bucket, buckets, context)
                return jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)
            net_inputs = self._map_buckets(Model.prepare_net_inputs, buckets, context)
            model = _bind_context(self, replace(context, row_mask=None))
            return call_net(model, net_inputs, buckets)

        # The layers that are called once per bucket cannot share batch statistics.
        can_crop = self.tuning.crop and not _uses_batch_statistics(
            self.features if accepts_buckets else self
        )
        partition = Partition.from_inputs(inputs, can_crop, row_mask)
        if has_padding_rows and accepts_buckets:
            inputs = clear_padding_rows(inputs, row_mask)
        elif has_padding_rows:
            inputs = fill_padding_rows(inputs, row_mask, axis_name)
        rows = partition.sort_rows((row_indices, row_mask))
        return partition.restore_rows(apply_net(partition.split(inputs), *rows))

    def _map_buckets(
        self, function: Callable[[Model, Any], Any], buckets: list[Any], context: BatchContext
    ) -> list[Any]:
        """Call `function(model, bucket)` on each bucket, from the same dropout state."""
        counters = [(x, x.get_value()) for _, x in nnx.to_flat_state(nnx.state(self, JetCounter))]
        results, start = [], 0
        for bucket in buckets:
            for counter, value in counters:
                if counter.get_value() is not value:
                    counter.set_value(value)
            stop = start + jax.tree.leaves(bucket)[0].shape[0]
            bucket_context = context.slice_rows(start, stop) if len(buckets) > 1 else context
            results.append(function(_bind_context(self, bucket_context), bucket))
            start = stop
        return results

    def _reseed_layers(self, key: Array, first_row_index: Array) -> Array:
        """Reseed Flax's random streams from `key`, and return a seed for `nets.Dropout`."""
        streams = nnx.to_flat_state(nnx.state(self, nnx.RngKey))
        for index, (_, stream) in enumerate(streams):
            stream_key = jax.random.fold_in(jax.random.fold_in(key, index), first_row_index)
            stream.set_value(jax.random.split(stream_key, stream.shape))
        return jax.random.bits(key, dtype=jnp.uint32)

    def _validate_outputs(self, outputs: Array, jet_count: int) -> Array:
        shape = (*outputs.shape, 1) if outputs.ndim == 1 else outputs.shape
        if shape not in [(jet_count, width) for width in self.task.output_sizes]:
            raise InputError(
                f"the net must return {' or '.join(map(str, self.task.output_sizes))} outputs per "
                f"jet, but it returned shape {outputs.shape} for {jet_count} jets"
            )
        outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
        return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs

    def prepare_net_inputs(self, inputs: Any) -> Any:
        """Return the standardized features.

        Args:
            inputs: `Jets`, to which the features are applied, or `PrecomputedFeatures`. Any other
                pytree is taken as precomputed features too.
        """
        if isinstance(inputs, Jets):
            features = self.features(inputs)
        elif isinstance(inputs, PrecomputedFeatures):
            features = inputs.values
        else:
            features = inputs
        if self.repeats_features:
            features = self.features(features)
        leaves, structure = jax.tree.flatten(features)
        leaves = [scale(x) if scale else x for scale, x in zip_longest(self.scaling, leaves)]
        return jax.tree.unflatten(structure, leaves)

    def get_variables(self) -> dict[str, nnx.Variable]:
        """Return the parameters and batch statistics by checkpoint key, such as "net-head-bias"."""
        state = nnx.to_flat_state(nnx.state(self, nnx.Not(TRANSIENT)))
        return {"-".join(map(str, path)): variable for path, variable in state}

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the parameters and batch statistics as host arrays, by checkpoint key."""
        return {name: np.asarray(variable[...]) for name, variable in self.get_variables().items()}

    def load_weights(self, weights: Mapping[str, Any], skip_prefix: str | None = None) -> None:
        """Set every parameter and batch statistic from `weights`.

        Args:
            weights: arrays by checkpoint key, as `get_weights` returns them.
            skip_prefix: keys that start with it are neither checked nor loaded.

        Raises:
            InputError: if a key is missing or unexpected, or a shape differs. Nothing is loaded.
        """
        variables = self.get_variables()
        names = sorted(weights.keys() | variables.keys())
        if skip_prefix is not None:
            names = [name for name in names if not name.startswith(skip_prefix)]
        for name in names:
            if name not in weights:
                raise InputError(f"the weights lack {name}, of shape {variables[name].shape}")
            if name not in variables:
                raise InputError(f"the weights include {name}, which the tagger does not have")
            if weights[name].shape != variables[name].shape:
                raise InputError(
                    f"{name} has shape {weights[name].shape}, but the tagger expects "
                    f"{variables[name].shape}"
                )
        for name in names:
            variables[name].set_value(jnp.asarray(weights[name]))

    def count_parameters(self) -> int:
        """Return the number of trainable scalars."""
        return sum(x.size for x in jax.tree.leaves(nnx.state(self, nnx.Param)))


def _uses_batch_statistics(module: Any) -> bool:
    return isinstance(module, nnx.Module) and any(
        isinstance(x, nnx.BatchNorm) and not x.use_running_average
        for _, x in nnx.iter_modules(module)
    )


def _bind_context[Module](module: Module, context: BatchContext) -> Module:
    return nnx.view(module, batch_context=context, raise_if_not_found=False)
