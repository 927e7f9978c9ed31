"""`compute`: apply a function to any number of jets, in blocks of similar size.

It is a pipeline of two thread pools. One reads windows of jets ahead of the devices, and for an
accelerator transfers them. The other pads each block, calls the function and fetches its outputs.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import batched, chain, cycle, zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np
from joblib import cpu_count

from jetjax._compile.block_shapes import (
    ACCELERATOR_WINDOW_SIZE,
    BlockPlan,
    BlockShape,
    JetFunction,
    JetGroup,
    find_used_inputs,
    infer_output_info,
    plan_groups,
)
from jetjax._kernels.batch_axes import restore_batch_axes
from jetjax._kernels.blocks import CPU_BLOCK_SIZE
from jetjax._runtime.progress import show_progress
from jetjax.data.blocks import (
    BlockIndices,
    BlockLoader,
    BlockReader,
    set_collection_slots,
    view_as_sample,
)
from jetjax.data.jets import Jets
from jetjax.data.nested import Computation, compute_nested, is_awkward
from jetjax.data.sample import Sample
from jetjax.errors import InputError

_HOST_WINDOW_SIZE = 20_000  # jets, if they are padded on the host: one shard of a store
_MAX_WINDOW_CONSTITUENTS = 2**23  # on average, if they are padded on a device
_MAX_PREFETCHED_WINDOWS = 6
# For fewer jets, padding on the host takes less time than compiling the padding for a device.
_MIN_JETS_TO_PAD_ON_DEVICE = 32_768
_BLOCKS_IN_FLIGHT = 4  # per accelerator: one is dispatched while the others run or are fetched

SampleValidator = Callable[[Sample], None]

_VALIDATORS: ContextVar[set[SampleValidator] | None] = ContextVar("validators", default=None)


class _Block(NamedTuple):
    """The jets of one call to the function. Any beyond `len(rows)` repeat the last."""

    load_jets: BlockLoader
    rows: np.ndarray
    device: Any


def compute(
    function: JetFunction,
    jets: Jets | Sample | Any,
    *,
    description: str | None = None,
) -> Any:
    """Compute `function(jets)` for any number of jets, on every core or device.

    Jets are grouped by size into blocks, so little time is spent on padding, and the working
    memory does not grow with the number of jets. Reading and transfers overlap the computation.

    Args:
        function: takes `Jets` with one batch axis, and returns an array or a pytree of arrays with
            that axis first. It must treat each jet independently and ignore padding, as every
            feature does. It is not jitted: features are already compiled, so a new lambda costs
            no compilation. Wrap a long function of your own in `jax.jit`. If it has an output per
            constituent that does not come unmodified from a feature, every block has the padded
            length of the input, which is slower.
        jets: `Jets` of any batch shape, a `Sample`, or an Awkward array of constituents at any
            depth, such as events x jets x constituents. It may also be a jet collection of
            coffea's NanoEvents, such as `events.FatJet`, and an array of dask-awkward.
        description: the title of a progress bar; None for no bar.

    Returns:
        The outputs as NumPy arrays, with jets and constituents in the order of the input. For an
        Awkward array they are Awkward arrays, nested as the jets are, with None for missing jets,
        and for jets of NanoEvents whose constituents are not all stored.

    Raises:
        InputError: if `function` calls a trained tagger whose jet radius is not the sample's.

    >>> jets = Jets.from_p4([[[3.0, 4.0, 0.0, 5.0]], [[6.0, 8.0, 0.0, 10.0]]])
    >>> compute(lambda j: j.pt, jets)
    array([ 5., 10.], dtype=float32)
    """
    if isinstance(jets, Sample):
        return _compute_sample(function, jets, description)
    if is_awkward(jets):
        compute_sample = partial(_compute_sample, description=description)
        return compute_nested(Computation(function, compute_sample, find_used_inputs), jets)
    if not isinstance(jets, Jets):
        raise InputError(
            f"jets must be Jets, a Sample or an Awkward array, not {type(jets).__name__}; use "
            "Jets.from_p4 for an array of momenta, and jetjax.load for a file"
        )
    results = _compute_sample(function, view_as_sample(jets), description)
    return restore_batch_axes(results, jets.batch_shape)


def register_sample_validator(validator: SampleValidator) -> None:
    """Have the enclosing `compute`, if there is one, call `validator` on its sample first."""
    validators = _VALIDATORS.get()
    if validators is not None:
        validators.add(validator)


def infer_output_shapes(
    function: JetFunction, sample: Sample, jet_count: int, padded_length: int
) -> Any:
    """Return the abstract outputs of `function` for a block of jets with the fields of `sample`.

    Every collection has `padded_length` too, so a shape that depends on any length changes with it.
    """
    sample = set_collection_slots(sample, dict.fromkeys(sample.collection_slots, padded_length))
    return infer_output_info(function, sample, BlockShape(jet_count, padded_length)).outputs


def _compute_sample(function: JetFunction, sample: Sample, description: str | None) -> Any:
    validators = set[SampleValidator]()
    token = _VALIDATORS.set(validators)
    try:
        groups = plan_groups(function, sample)
    finally:
        _VALIDATORS.reset(token)
    for validator in validators:
        validator(sample)
    results = jax.tree.map(
        lambda x: np.empty((len(sample), *x.shape[1:]), x.dtype), groups[0].plan.outputs
    )
    with show_progress(description, len(sample)) as bar:
        for group in groups:
            _compute_group(function, group, results, bar.advance)
    return results


def _compute_group(
    function: JetFunction, group: JetGroup, results: Any, report_progress: Callable[[int], Any]
) -> None:
    """Write the outputs for the jets of `group` to their rows of `results`."""
    sample = group.sample
    # Each device needs its own compilation, which a few blocks would not amortize.
    devices: list[Any] = jax.local_devices()[: 1 + len(sample) // (4 * CPU_BLOCK_SIZE)]
    if len(devices) == 1:
        devices = [jax.config.jax_default_device]
    is_cpu = jax.default_backend() == "cpu"
    # On the CPU, the extra threads pad the next blocks while the others wait for theirs.
    thread_count = cpu_count() * 3 // 2 if is_cpu else _BLOCKS_IN_FLIGHT * len(devices)
    # An accelerator has memory for the intermediate arrays of one dispatch, not of all in flight.
    dispatch_locks = {x: nullcontext() if is_cpu else threading.Lock() for x in devices}
    use_device = capture_jax_config()

    def run_block(block: _Block) -> int:
        with dispatch_locks[block.device], use_device(block.device):
            outputs = function(block.load_jets())
        outputs = jax.device_get(outputs)
        rows = block.rows if group.rows is None else group.rows[block.rows]
        jax.tree.map(lambda result, x: _store_output(result, rows, x), results, outputs)
        return len(rows)

    with (
        _prefetch_blocks(function, sample, group.plan, devices) as blocks,
        ThreadPoolExecutor(thread_count) as pool,
    ):
        for jet_count in pool.map(run_block, blocks, buffersize=2 * thread_count):
            report_progress(jet_count)


def capture_jax_config() -> Callable[..., Any]:
    """Return a context manager that applies this thread's JAX precision settings in another.

    Its argument is the default device; this thread's if it is omitted.
    """
    is_x64 = jax.config.jax_enable_x64
    precision = jax.config.jax_default_matmul_precision

    @contextmanager
    def apply_config(device: Any = jax.config.jax_default_device) -> Iterator[None]:
        with (
            jax.enable_x64(is_x64),
            jax.default_matmul_precision(precision),
            jax.default_device(device),
        ):
            yield

    return apply_config


@contextmanager
def _prefetch_blocks(
    function: JetFunction, sample: Sample, plan: BlockPlan, devices: list[Any]
) -> Iterator[Iterator[_Block]]:
    """Yield an iterator over the blocks of `sample`, whose windows are read ahead in threads."""
    pad_on_device = jax.default_backend() != "cpu" and len(sample) >= _MIN_JETS_TO_PAD_ON_DEVICE
    if pad_on_device:
        padded_lengths = {shape.padded_length for shape in plan.shapes.values()}
        fields, columns = find_used_inputs(function, sample, padded_lengths)
        window_size = min(
            ACCELERATOR_WINDOW_SIZE,
            int(_MAX_WINDOW_CONSTITUENTS / max(1, sample.sizes.mean())),
            -(-len(sample) // len(devices)),
        )
        prefetch_count = max(len(devices), min(cpu_count(), _MAX_PREFETCHED_WINDOWS))
    else:
        fields, columns = set(sample.fields), set(sample.per_jet)
        window_size, prefetch_count = _HOST_WINDOW_SIZE, 1
    reader = BlockReader(sample, fields, columns, cpu_count())
    use_device = capture_jax_config()

    def load_window(rows: np.ndarray, device: Any) -> list[_Block]:
        indices, jet_counts = _group_by_size(sample.sizes[rows], plan)
        if pad_on_device:
            with use_device(device):
                loaders = reader.transfer_window(rows, indices)
        else:
            loaders = reader.read_window(rows, indices)
        block_rows = (rows[x[:count]] for (x, _), count in zip(indices, jet_counts, strict=True))
        return list(map(_Block, loaders, block_rows, cycle([device] if pad_on_device else devices)))

    with ThreadPoolExecutor(prefetch_count) as pool:
        window_rows = reader.split_windows(window_size)
        windows = pool.map(load_window, window_rows, cycle(devices), buffersize=prefetch_count)
        yield _interleave_windows(windows, len(devices) if pad_on_device else 1)


def _interleave_windows(windows: Iterable[list[_Block]], window_count: int) -> Iterator[_Block]:
    """Alternate between `window_count` windows at a time, since each is on a different device."""
    for group in batched(windows, window_count, strict=False):
        yield from filter(None, chain.from_iterable(zip_longest(*group)))


def _group_by_size(sizes: np.ndarray, plan: BlockPlan) -> tuple[list[BlockIndices], list[int]]:
    """Split a window into blocks, largest jets first. Also return each one's count of real jets."""
    # NumPy sorts 16-bit integers in linear time.
    order = np.argsort(sizes.astype(np.uint16), kind="stable")[::-1]
    blocks, jet_counts = [], []
    while len(order):
        shape = plan.shapes[int(sizes[order[0]])]
        indices, order = order[: shape.jet_count], order[shape.jet_count :]
        jet_counts.append(len(indices))
        if len(indices) < shape.jet_count:
            indices = np.pad(indices, (0, shape.jet_count - len(indices)), mode="edge")
        blocks.append((indices, shape.padded_length))
    return blocks, jet_counts


def _store_output(result: np.ndarray, rows: np.ndarray, output: Any) -> None:
    """Write a block's output. A constituent axis is truncated, or extended with its last entry."""
    values = np.asarray(output)[tuple(map(slice, (len(rows), *result.shape[1:])))]
    if values.shape[1:] != result.shape[1:]:
        missing = np.subtract(result.shape[1:], values.shape[1:])
        values = np.pad(values, [(0, 0), *((0, count) for count in missing)], mode="edge")
    result[rows] = values
