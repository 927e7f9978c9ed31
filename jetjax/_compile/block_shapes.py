"""The shapes of the blocks into which `compute` splits a sample. Each costs a compilation."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax._compile import jax_compat, target_platform, track_shape_inference
from jetjax._kernels.blocks import CPU_BLOCK_SIZE, MAX_PADDED_LENGTH, TYPICAL_PADDED_LENGTH
from jetjax._kernels.memory import estimate_max_batch_size
from jetjax.data.blocks import (
    get_bucket_size,
    group_by_collection_size,
    make_abstract_block_factory,
    round_collection_slots,
)
from jetjax.data.jet_collections import list_used_fields
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError

JetFunction = Callable[[Jets], Any]

# Jets in a block on an accelerator. At 15 million jets per second it runs for 2 ms, which hides
# the Python dispatch of several features.
MAX_ACCELERATOR_BLOCK_SIZE = 32_768
# Jets that are read, transferred and sorted by size together for an accelerator.
ACCELERATOR_WINDOW_SIZE = 4 * MAX_ACCELERATOR_BLOCK_SIZE
# Padded constituents in a sample, below which more bucket sizes do not amortize compilation.
_MAX_SMALL_INPUT_SIZE = 2**23
_MIN_BLOCK_SIZE = 8
# Clustering one CPU block takes about as long as padding and dispatching it in Python. So in a
# large sample, features that cluster get several blocks per call, which their kernels split again.
_CLUSTERING_BLOCK_SIZE = 4 * CPU_BLOCK_SIZE
_MIN_CLUSTERING_BLOCK_COUNT = 16


class BlockShape(NamedTuple):
    jet_count: int
    padded_length: int


class OutputInfo(NamedTuple):
    """What a function returns for one block shape.

    Attributes:
        outputs: a pytree of `jax.ShapeDtypeStruct`.
        kernels: identifies the features and taggers that the function calls, or else the function.
        is_kernel_output: whether the outputs come unmodified from those features and taggers.
    """

    outputs: Any
    kernels: Hashable
    is_kernel_output: bool

    @property
    def per_jet_shapes(self) -> list[tuple[int, ...]]:
        return [x.shape[1:] for x in jax.tree.leaves(self.outputs)]


class BlockPlan(NamedTuple):
    """How to split a sample.

    Attributes:
        outputs: the abstract outputs of a block at the input's padded length.
        shapes: the block shape for each jet size in the sample.
    """

    outputs: Any
    shapes: dict[int, BlockShape]


class JetGroup(NamedTuple):
    """Jets whose blocks have the same padded length for each collection.

    Attributes:
        rows: their indices in the input, or None if they are the whole input.
    """

    rows: np.ndarray | None
    sample: Sample
    plan: BlockPlan


def infer_output_info(function: JetFunction, sample: Sample, shape: BlockShape) -> OutputInfo:
    """Trace `function` on a block of `shape`, and validate that each output has a jet axis."""
    provenance: list = []

    def call_function(jets: Jets) -> Any:
        with track_shape_inference(jets) as inference:
            outputs = function(jets)
        kernels = tuple(inference.calls) or id(function)
        provenance.extend([kernels, inference.is_kernel_output(outputs)])
        return outputs

    outputs = jax.eval_shape(call_function, make_abstract_block_factory(sample)(*shape))
    for array in jax.tree.leaves(outputs):
        if array.shape[:1] != (shape.jet_count,):
            raise InputError(
                f"function must return one result per jet, but for {shape.jet_count} jets it "
                f"returned an array of shape {array.shape}; put the jet axis first, or use jax.vmap"
            )
    return OutputInfo(outputs, *provenance)


def plan_groups(function: JetFunction, sample: Sample) -> list[JetGroup]:
    """Choose the padded lengths of the collections, and then the block shapes.

    Collections keep the input's padded lengths if the shape of an output depends on them.
    """

    def plan_input() -> JetGroup:
        return JetGroup(None, sample, plan_blocks(function, sample))

    def get_shapes(group: JetGroup) -> list[tuple[int, ...]]:
        return [x.shape[1:] for x in jax.tree.leaves(group.plan.outputs)]

    if not sample.collection_slots:
        return [plan_input()]
    groups = []
    for rows in group_by_collection_size(sample):
        subset = round_collection_slots(sample[rows])
        groups.append(JetGroup(rows, subset, plan_blocks(function, subset)))
    if not any(get_shapes(groups[0])):
        return groups
    whole_input = plan_input()
    is_independent = all(get_shapes(group) == get_shapes(whole_input) for group in groups)
    return groups if is_independent else [whole_input]


def plan_blocks(function: JetFunction, sample: Sample) -> BlockPlan:
    """Choose a block shape for each jet size.

    An output may depend on the padded length in any way. So the padded length differs from the
    input's only if no output shape depends on it, or if the outputs come unmodified from features
    and have one entry per constituent.
    """
    size_counts = np.bincount(sample.sizes, minlength=1)
    sizes = np.flatnonzero(size_counts).tolist() or [0]
    get_info = cache(lambda shape: infer_output_info(function, sample, shape))

    @cache
    def get_shape(padded_length: int, min_size: int = 0) -> BlockShape:
        fraction = size_counts[min_size:].sum() / max(1, len(sample))
        shape = BlockShape(
            _choose_block_size(function, sample, padded_length, fraction), padded_length
        )
        is_large = len(sample) >= _MIN_CLUSTERING_BLOCK_COUNT * _CLUSTERING_BLOCK_SIZE
        if is_large and shape.jet_count == CPU_BLOCK_SIZE and is_clustering():
            return shape._replace(jet_count=_CLUSTERING_BLOCK_SIZE)
        return shape

    @cache
    def is_clustering() -> bool:
        """Return whether `function` clusters, and calls no net, whose memory grows with a block."""
        kernels = get_info(BlockShape(CPU_BLOCK_SIZE, typical_length)).kernels
        modules = {x.__module__ for x, _ in kernels} if isinstance(kernels, tuple) else set()
        has_only_features = all(x.startswith(("jetjax.features.", "jetjax.data.")) for x in modules)
        return has_only_features and "jetjax.features.clustering" in modules

    def get_padded_length(size: int) -> int:
        """Leave one entry of padding, which gives the output for padding, if the input has any."""
        return size if size == sample.slots == MAX_PADDED_LENGTH else get_bucket_size(1 + size)

    max_typical_size = max((size for size in sizes if size < TYPICAL_PADDED_LENGTH), default=0)
    typical_length = get_bucket_size(1 + max_typical_size, 2)
    is_small = len(sample) * typical_length <= _MAX_SMALL_INPUT_SIZE
    if is_small and sizes[0] < typical_length:
        smallest = get_shape(typical_length)
        smallest = _reuse_compiled_shape(get_info(smallest).kernels, smallest)
    else:
        smallest = get_shape(get_padded_length(sizes[0]))
    shapes = {}
    for size in sizes:
        length = get_padded_length(size)
        shapes[size] = smallest if size < smallest.padded_length else get_shape(length, length // 2)

    info = get_info(smallest)
    distinct_shapes = set(shapes.values())
    if not is_small:
        typical_shapes = [x for x in distinct_shapes if x.padded_length <= TYPICAL_PADDED_LENGTH]
        _get_compiled_shapes(info.kernels)[:] = typical_shapes
    if isinstance(info.outputs, jax.ShapeDtypeStruct) and info.per_jet_shapes == [()]:
        return BlockPlan(info.outputs, shapes)
    expected = get_info(get_shape(min(sample.slots, MAX_PADDED_LENGTH))).per_jet_shapes
    if all(get_info(x).per_jet_shapes == expected for x in distinct_shapes):
        return BlockPlan(info.outputs, shapes)
    input_shape = get_shape(sample.slots)
    input_info = get_info(input_shape)
    if info.is_kernel_output and all(
        _has_constituent_axes(get_info(x), x.padded_length, input_info, sample.slots)
        for x in distinct_shapes
    ):
        return BlockPlan(input_info.outputs, shapes)
    return BlockPlan(input_info.outputs, dict.fromkeys(sizes, input_shape))


def find_used_inputs(
    function: JetFunction, sample: Sample, padded_lengths: Iterable[int]
) -> tuple[set[str], set[str]]:
    """Return the optional fields and the per-jet columns on which `function` depends."""
    if jax_compat.dce_jaxpr is None:
        return set(sample.fields), set(sample.per_jet)
    fields, columns = set[str](), set[str]()
    for padded_length in padded_lengths:
        jets = make_abstract_block_factory(sample)(_MIN_BLOCK_SIZE, padded_length)
        jaxpr = _trace_for_backend(function, jets).jaxpr
        _, flags = jax_compat.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        is_used = jax.tree.unflatten(jax.tree.structure(jets), flags)
        fields |= set(list_used_fields(is_used))
        columns |= {name for name, flag in is_used.per_jet.items() if flag}
    return fields, columns


@lru_cache(256)
def _get_compiled_shapes(kernels: Hashable) -> list[BlockShape]:
    """Return the mutable list of the shapes for which `kernels` have been compiled."""
    return []


def _reuse_compiled_shape(kernels: Hashable, required: BlockShape) -> BlockShape:
    """Return the smallest compiled shape that contains `required`; else record and return that."""
    compiled = _get_compiled_shapes(kernels)
    # A tagger calls its features and then its net, which compiles much faster than they do.
    features = _get_compiled_shapes(kernels[:-1]) if isinstance(kernels, tuple) else []
    candidates = [x for x in compiled + features if np.greater_equal(x, required).all()]
    if not candidates:
        compiled.append(required)
    return min(candidates, key=np.prod, default=required)


def _has_constituent_axes(
    info: OutputInfo, padded_length: int, input_info: OutputInfo, input_length: int
) -> bool:
    """Return whether each axis that depends on the padded length has one entry per constituent."""
    shapes, input_shapes = info.per_jet_shapes, input_info.per_jet_shapes
    return len(shapes) == len(input_shapes) and all(
        size == input_size or (size, input_size) == (padded_length, input_length)
        for shape, input_shape in zip(shapes, input_shapes, strict=True)
        for size, input_size in zip(shape, input_shape, strict=True)
    )


def _choose_block_size(
    function: JetFunction, sample: Sample, padded_length: int, fraction: float = 1.0
) -> int:
    """Return the jet count of a block, if `fraction` of the jets need `padded_length`."""
    # Each jet in a block costs as much as the largest, so rare large jets get small blocks.
    jet_count = len(sample)
    if padded_length > TYPICAL_PADDED_LENGTH:
        jet_count = int((sample.sizes >= padded_length // 2).sum())
    if jet_count <= 2 * _MIN_BLOCK_SIZE:  # a block is filled with copies, which cost as much
        return max(1, min(_MIN_BLOCK_SIZE, 2**12 // padded_length))
    if jax.default_backend() == "cpu":
        return min(CPU_BLOCK_SIZE, 2**16 // padded_length)
    # Steps of four, so that similar samples share their executables.
    block_size = 128
    while block_size < min(jet_count, fraction * min(len(sample), ACCELERATOR_WINDOW_SIZE)):
        block_size *= 4
    jaxpr = _trace_for_backend(
        function, make_abstract_block_factory(sample)(_MIN_BLOCK_SIZE, padded_length)
    )
    memory_limit = 1 << (estimate_max_batch_size(jaxpr, _MIN_BLOCK_SIZE).bit_length() - 1)
    return min(block_size, memory_limit, MAX_ACCELERATOR_BLOCK_SIZE)


def _trace_for_backend(function: JetFunction, jets: Jets) -> Any:
    with target_platform(target_platform.value or jax.default_backend()):
        return jax.make_jaxpr(function)(jets)
