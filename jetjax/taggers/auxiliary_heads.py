"""The heads of a model's auxiliary targets, and their outputs in the input's constituent order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jetjax._compile import CachedJit
from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.nets.buckets import BucketLayout, list_buckets
from jetjax.nets.encoding import Encoding, EncodingNet
from jetjax.nets.heads import find_head_path, get_submodule, replace_submodule
from jetjax.tasks.auxiliary import AuxiliaryTarget
from jetjax.tasks.auxiliary_fitting import MAIN_OUTPUT, can_share_head

_HIDDEN_WIDTH = 64


class Outputs(NamedTuple):
    """The outputs of the main task, and those of each auxiliary target by name."""

    main: Array
    auxiliary: dict[str, Array]


def get_main_output(outputs: Any) -> Array:
    """Return the main task's part of an array, of `Outputs`, or of a dict that a net returned."""
    if not isinstance(outputs, Mapping):
        return outputs.main if isinstance(outputs, Outputs) else outputs
    if MAIN_OUTPUT not in outputs:
        raise InputError(
            f"a dict that the net returns must have the main task's outputs as {MAIN_OUTPUT!r}, "
            f"but its keys are {list(outputs)}"
        )
    return outputs[MAIN_OUTPUT]


class _RecordingHead(nnx.Module):
    """Wraps a net's head for one call, and passes its input to `record`."""

    def __init__(self, head: Any, record: Callable[[Array], None]) -> None:
        self.head, self.record = head, record

    def __call__(self, inputs: Array, *arguments: Any, **options: Any) -> Any:
        self.record(inputs)
        return self.head(inputs, *arguments, **options)


def apply_with_encoding(net: Any, inputs: Any) -> tuple[Any, Encoding | None]:
    """Return `net(inputs)`, and the representations that its head got; None if it has no head."""
    path = find_head_path(net)
    if not path:
        return net(inputs), None
    head = get_submodule(net, path)
    if _has_encoding(net):
        encoding = net.encode(inputs)
        return head(encoding.jets), encoding
    recorded: list[Array] = []
    copy = nnx.clone(net, variables=False)  # shares the variables, so batch statistics update
    outputs = replace_submodule(copy, path, _RecordingHead(head, recorded.append))(inputs)
    return outputs, Encoding(recorded[0]) if len(recorded) == 1 else None


def _has_encoding(net: Any) -> bool:
    """Return whether `net(x)` is `net.head(net.encode(x).jets)`, which an override may change."""
    owner = next((x for x in type(net).__mro__ if "__call__" in vars(x)), None)
    return owner is EncodingNet


class AuxiliaryHead(nnx.Module):
    """An MLP on a jet's representation, and for a per-constituent target on each particle's too."""

    def __init__(self, target: AuxiliaryTarget, *, rngs: nnx.Rngs) -> None:
        self.inputs = nnx.List(nnx.Linear(x, _HIDDEN_WIDTH, rngs=rngs) for x in target.head_inputs)
        self.hidden = nnx.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH, rngs=rngs)
        # The head starts as a constant, so that its first gradients do not perturb the backbone.
        output_count, zeros = target.task.output_sizes[-1], nnx.initializers.zeros
        self.output = nnx.Linear(_HIDDEN_WIDTH, output_count, kernel_init=zeros, rngs=rngs)

    def __call__(self, encoding: Encoding) -> Array | list[Array]:
        hidden = self.inputs[0](encoding.jets)
        if len(self.inputs) == 1:
            return self._apply_layers(hidden)
        contexts = BucketLayout.from_arrays(encoding.particles).split_jets(hidden)
        return [
            self._apply_layers(self.inputs[1](particles) + context[:, None])
            for particles, context in zip(encoding.particles, contexts, strict=True)
        ]

    def _apply_layers(self, hidden: Array) -> Array:
        return self.output(nnx.relu(self.hidden(nnx.relu(hidden))))


class AuxiliaryHeads(nnx.Module):
    """The auxiliary targets of a model, with a head for each that its net does not return.

    Args:
        constituent_order: as for `Tagger`.
    """

    def __init__(
        self,
        targets: tuple[AuxiliaryTarget, ...],
        constituent_order: Callable[[Jets], Array] | None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.targets = nnx.static(targets)
        self.constituent_order = constituent_order
        self.heads = nnx.List(AuxiliaryHead(x, rngs=rngs) for x in targets if x.head_inputs)

    @property
    def constituent_targets(self) -> list[AuxiliaryTarget]:
        """The targets that have one value per constituent."""
        return [target for target in self.targets if target.is_per_constituent]

    def __call__(self, net: Any, net_inputs: Any, buckets: Sequence[Any], slots: Any) -> Outputs:
        """Apply `net` and the heads to `net_inputs`, which were computed from `buckets`.

        If the buckets are `Jets`, a per-constituent output follows their order and is padded to
        `slots`. It is 0 in the padding, and NaN for a constituent that the features truncated.
        """
        if self.heads:
            main, encoding = apply_with_encoding(net, net_inputs)
            assert encoding is not None  # only a net that has one is given heads
            values = {
                x.name: head(encoding) for x, head in zip(self.targets, self.heads, strict=True)
            }
        else:
            main = values = net(net_inputs)
        outputs = {}
        for target in self.targets:
            parts = [_validate_output(target, x) for x in list_buckets(values[target.name])]
            if target.is_per_constituent and isinstance(buckets[0], Jets):
                parts = [self._restore_order(*x, slots) for x in zip(parts, buckets, strict=True)]
            outputs[target.name] = jnp.concatenate(parts)
        return Outputs(get_main_output(main), outputs)

    def _restore_order(self, values: Array, jets: Jets, slots: Any) -> Array:
        def expand(per_constituent: Array) -> Array:
            return jnp.expand_dims(per_constituent, range(2, values.ndim))

        if self.constituent_order:
            length, ranks = values.shape[1], jnp.argsort(self.constituent_order(jets), axis=1)
            values = jnp.take_along_axis(values, expand(jnp.minimum(ranks, length - 1)), axis=1)
            values = jnp.where(expand(ranks < length), values, jnp.nan)
        elif values.shape[:2] != jets.mask.shape:
            raise InputError(
                f"a per-constituent output has shape {values.shape} for jets of shape "
                f"{jets.mask.shape}; if the features sort or truncate, set `constituent_order`"
            )
        values = jnp.where(expand(jets.mask), values, 0)
        return jnp.pad(values, [(0, 0), (0, slots - jets.slots), (0, 0)][: values.ndim])

    def reduce_to_losses(self, outputs: Outputs, jets: Any) -> Outputs:
        """Replace each per-constituent output with its loss, summed over each of `jets`.

        Training then sees only per-jet arrays, whatever the length of a bucket or microbatch.
        """
        losses = {
            x.name: x.compute_losses(outputs.auxiliary[x.name], x.compute_labels(jets)).sum(axis=1)
            for x in self.constituent_targets
        }
        return Outputs(outputs.main, outputs.auxiliary | losses)

    def copy_heads(self, source: AuxiliaryHeads) -> None:
        """Copy the weights of each head of `source` whose target this model has too."""
        for old, old_head in zip(source.targets, source.heads, strict=False):
            for target, head in zip(self.targets, self.heads, strict=False):
                if can_share_head(old, target) and old.head_inputs == target.head_inputs:
                    nnx.update(head, jax.tree.map(jnp.asarray, nnx.state(old_head)))


def compile_auxiliary_outputs(
    graph: nnx.GraphDef, tuning: Tuning, per_constituent: bool
) -> Callable[[nnx.State, Jets], dict[str, Array]]:
    """Return the function from a `Model`'s state and jets to the outputs of one kind of target."""

    def compute_outputs(state: nnx.State, jets: Jets) -> dict[str, Array]:
        model = nnx.merge(graph, state, copy=True)
        with jax.default_matmul_precision("highest"):
            outputs = model(jets, auxiliary=True).auxiliary
        targets = (x for x in model.auxiliary.targets if x.is_per_constituent == per_constituent)
        return {target.name: outputs[target.name] for target in targets}

    # Cropping would give each microbatch another output shape.
    microbatched = tuning._replace(crop=tuning.crop and not per_constituent).scoring(
        compute_outputs
    )
    return CachedJit(lambda state, jets: microbatched(state, jets))


def name_auxiliary_columns(
    targets: Sequence[AuxiliaryTarget], outputs: Mapping[str, Array], inputs: Any
) -> dict[str, Array]:
    """Convert `outputs` to the targets' columns, with 0 in the padding if `inputs` are `Jets`."""
    columns = {}
    for target in targets:
        has_padding = target.is_per_constituent and isinstance(inputs, Jets)
        for name, values in target.compute_columns(outputs[target.name]).items():
            columns[name] = jnp.where(inputs.mask, values, 0) if has_padding else values
    return columns


def _validate_output(target: AuxiliaryTarget, values: Array) -> Array:
    """Return `values` as float32, without a last axis for a number or two categories."""
    rank = 2 if target.is_per_constituent else 1
    sizes = target.task.output_sizes
    if values.ndim < rank or (values.shape[rank:] or (1,)) not in [(size,) for size in sizes]:
        raise InputError(
            f"the net must return {' or '.join(map(str, sizes))} outputs per "
            f"{'constituent' if rank == 2 else 'jet'} for {target.name!r}, got shape {values.shape}"
        )
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    if values.ndim == rank or values.shape[-1] > 2:
        return values
    return values[..., 0] if values.shape[-1] == 1 else values[..., 1] - values[..., 0]
