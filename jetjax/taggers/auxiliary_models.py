"""Attaching auxiliary targets to a tagger, and the models that fine-tune their heads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import msgspec
import numpy as np
from flax import nnx

from jetjax._compile import CachedJit, jax_compat
from jetjax._compile.block_shapes import find_used_inputs
from jetjax._runtime.progress import log
from jetjax.data.blocks import make_abstract_block_factory
from jetjax.data.fields import FIELDS
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.expressions import Expression, parse_expression
from jetjax.nets.buckets import list_buckets
from jetjax.nets.encoding import Encoding, EncodingNet
from jetjax.nets.heads import find_head_path, get_submodule
from jetjax.taggers.auxiliary_heads import apply_with_encoding
from jetjax.taggers.model import Model
from jetjax.taggers.tagger import Tagger
from jetjax.tasks import Task
from jetjax.tasks.auxiliary import AuxiliaryTarget

_TRACED_SHAPE = 8, 64  # jets, and their padded length


def attach_auxiliary_targets(
    tagger: Tagger, targets: tuple[AuxiliaryTarget, ...], sample: Sample, task: Task
) -> Tagger:
    """Return `tagger` with `targets`, if its net can predict them and does not read them."""
    tagger = replace(tagger, auxiliary_targets=())
    # A custom net's constructor may not be traceable.
    custom_model = None if tagger.name else Model(tagger, task=task)

    def apply_model(jets: Jets) -> tuple[Any, Encoding | None]:
        model = nnx.clone(custom_model) if custom_model else Model(tagger, task=task)
        model.eval()
        return apply_with_encoding(model.net, model.prepare_net_inputs(jets))

    with prefix_errors(sample.name):
        jets = make_abstract_block_factory(sample)(*_TRACED_SHAPE)
        outputs, encoding = jax.eval_shape(apply_model, jets)
    targets = tuple(_size_head(x, outputs, encoding, tagger.name or "this net") for x in targets)
    _validate_no_leak(tagger.features if tagger.name else apply_model, targets, sample)
    names = [target.name for target in targets if target.is_per_constituent]
    if names and custom_model and not tagger.constituent_order:
        _validate_unsorted(apply_model, names[0], sample)
    return replace(tagger, auxiliary_targets=targets)


def _validate_unsorted(apply_model: Callable[[Jets], Any], name: str, sample: Sample) -> None:
    """Raise if per-constituent outputs ignore a reversal of the constituents, as after a sort."""
    part = sample[: _TRACED_SHAPE[0]]
    jets = part.padded(max(part.sizes.max(), _TRACED_SHAPE[1]))

    @jax.jit
    def compute_values(jets: Jets) -> Any:
        outputs, encoding = apply_model(jets)
        return list_buckets(outputs[name] if isinstance(outputs, Mapping) else encoding.particles)[
            0
        ]

    original, reversed_ = map(compute_values, (jets, jets.map_constituents(lambda x: x[:, ::-1])))
    tolerance = 1e-3 * np.ptp(original, axis=1).max()
    if abs(original - reversed_).max() < tolerance:
        raise InputError(
            f"the features reorder the constituents, so the outputs for {name!r} would not match "
            "its labels; give the Tagger a `constituent_order`"
        )


def _size_head(
    target: AuxiliaryTarget, outputs: Any, encoding: Encoding | None, net_name: str
) -> AuxiliaryTarget:
    """Return `target` with its `head_inputs`, given the abstract results of the net."""
    if isinstance(outputs, Mapping):
        if target.name not in outputs:
            raise InputError(
                f"`auxiliary_targets` has {target.name!r}, but the dict that the net returns has "
                f"only {list(outputs)}"
            )
        return target
    if encoding is None or getattr(encoding.jets, "ndim", 0) != 2:
        raise InputError(
            "`auxiliary_targets` requires a net that returns a dict, or whose attribute 'head' "
            "takes an array of shape (jets, width)"
        )
    if target.is_per_constituent and not encoding.particles:
        raise InputError(
            f"`auxiliary_targets` has {target.name!r}, with one value per constituent, but "
            f"{net_name} has no per-particle representation; use pfn, efn, transformer, part, "
            "particlenet, or a net that returns a dict"
        )
    inputs = [encoding.jets, *encoding.particles[: target.is_per_constituent]]
    return msgspec.structs.replace(target, head_inputs=tuple(x.shape[-1] for x in inputs))


def _validate_no_leak(
    function: Callable[[Jets], Any], targets: tuple[AuxiliaryTarget, ...], sample: Sample
) -> None:
    """Raise if `function` reads every stored column of a target, and warn if it reads some."""
    if jax_compat.dce_jaxpr is None:
        return
    fields, columns = find_used_inputs(function, sample, _TRACED_SHAPE[1:])
    inputs = fields | columns
    for target in targets:
        sources = _find_stored_sources(parse_expression(target.expression), sample)
        leaked = ", ".join(sorted(sources & inputs))
        if leaked and sources <= inputs:
            raise InputError(
                f"the auxiliary target {target.name} is computed from {leaked}, which the tagger "
                "reads as an input; remove it from the inputs, or from `auxiliary_targets`"
            )
        if leaked:
            log.warning("The auxiliary target %s depends on the inputs %s", target.name, leaked)


def _find_stored_sources(expression: Expression, sample: Sample) -> set[str]:
    """Return the fields, extras and columns that determine the values that are not missing."""
    root = expression.root
    if root.value == "where":
        branches = [x for x in root.operands[1:] if not _is_nan(x.value)]
        if len(branches) == 1:
            return _find_stored_sources(expression._replace(root=branches[0]), sample)
    field_names = {column: name for name in FIELDS for column in FIELDS[name].columns}
    stored = {*sample.fields, *sample.per_jet}
    sources: set[str] = set()
    for name in expression.names:
        scope, _, unqualified = name.partition(".")
        name = unqualified if scope in ("extras", "fields", "per_jet") else name
        candidates = f"input_{name}", name, field_names.get(name, name)
        sources.update([x for x in candidates if x in stored][:1])
    return sources


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def read_step_inputs(model: Model, jets: Jets) -> Any:
    """Return all that a training step computes from `jets`, so that other fields are not loaded."""
    targets = model.auxiliary.constituent_targets if model.auxiliary else []
    return model.features(jets), [target.compute_labels(jets) for target in targets]


def get_initial_weights(model: Model, pretrained: Model) -> dict[str, Any]:
    """Return the weights of `pretrained` under the keys of `model`, whose targets may differ."""
    if model.auxiliary and pretrained.auxiliary:
        model.auxiliary.copy_heads(pretrained.auxiliary)

    def select_weights(source: Model, is_auxiliary: bool) -> dict[str, Any]:
        weights = source.get_weights().items()
        return {key: x for key, x in weights if key.startswith("auxiliary-") == is_auxiliary}

    return select_weights(pretrained, False) | select_weights(model, True)


class _HeadNet(EncodingNet):
    """The head of a net, whose inputs are the `Encoding` of the frozen backbone."""

    def __init__(self, head: nnx.Module) -> None:
        self.head = head

    def encode(self, inputs: Encoding) -> Encoding:
        return inputs


def build_heads_model(model: Model) -> Model:
    """Return a model with the frozen backbone of `model` as features, and all of its heads."""
    assert model.auxiliary
    if not model.auxiliary.heads:
        raise InputError("`freeze` requires a net that returns the output of its head, not a dict")
    needs_particles = bool(model.auxiliary.constituent_targets)
    backbone = nnx.clone(model)
    backbone.eval()
    graph, state = nnx.split(backbone)

    def compute_encoding(state: nnx.State, jets: Jets) -> Encoding:
        merged = nnx.merge(graph, state, copy=True)
        with jax.default_matmul_precision("highest"):
            _, encoding = apply_with_encoding(merged.net, merged.prepare_net_inputs(jets))
        assert encoding
        return encoding if needs_particles else Encoding(encoding.jets)

    # The particles' representations are too large to precompute, so each step microbatches them.
    function = compute_encoding if needs_particles else model.tuning.scoring(compute_encoding)
    tagger = Tagger(
        partial(CachedJit(lambda state, jets: function(state, jets)), state),
        _HeadNet(get_submodule(model.net, find_head_path(model.net))),
    )
    if needs_particles:
        tagger = replace(tagger, tuning=model.tuning)
    heads_model = Model(tagger, task=model.task)
    heads_model.auxiliary = nnx.data(model.auxiliary)  # shared, so training updates `model` too
    return heads_model
