"""Running an algorithm on every device, for many steps per call. This is the only use of pmap."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jetjax._compile import CachedJit, target_platform
from jetjax._runtime.batching import capture_jax_config
from jetjax.training.batches import Batch
from jetjax.training.steps import DEVICE_AXIS, Algorithm, Evaluation, TrainState, Weights


class Dispatcher:
    """The compiled functions of `algorithm`. Their batches have leading axes (device, step).

    Args:
        devices: by default those of all processes.

    Attributes:
        train: maps the state, the batches and the number of steps that have jets to the next state
            and the summed loss.
        evaluate: maps the weights, the batches and that number to each step's `Evaluation`.
    """

    def __init__(self, algorithm: Algorithm, devices: Sequence[jax.Device] | None = None) -> None:
        self._devices = sorted(devices or jax.devices(), key=lambda x: x.process_index)
        self._platform = self._devices[0].platform
        self._local_device_count = len(self._devices) // jax.process_count()
        options = algorithm.tuning.get_compiler_options(self._platform)
        self.train = self._compile_on_devices(partial(_train_steps, algorithm), options)
        self.evaluate = self._compile_on_devices(partial(_evaluate_steps, algorithm), options)
        self._replicate = self._compile_on_devices(lambda state, *_: state)
        self._sum_flags = self._compile_on_devices(
            lambda _, flags, __: lax.psum(flags, DEVICE_AXIS)
        )

    def replicate_state(self, state: TrainState) -> TrainState:
        """Return `state` with the sharding that `train` returns, so that `train` compiles once."""
        return self._replicate(state, np.zeros(self._local_device_count, np.int32), 0)

    def start_poll(self, *flags: bool) -> Any:
        """Return an array, possibly pending, that is nonzero where any process has set the flag.

        Call it before a dispatch, and read the result after it. Devices run programs in order, so
        the result then arrives without waiting for that dispatch.
        """
        if jax.process_count() == 1:
            return flags
        return self._sum_flags(None, np.tile(np.int32(flags), (self._local_device_count, 1)), 0)

    def prefetch_batches(
        self, dispatches: Iterator[tuple[Batch, int]]
    ) -> Iterator[tuple[Batch, int]]:
        """Yield `dispatches`, while a thread copies the next batches to the devices."""
        if jax.process_count() > 1:  # only pmap assembles global arrays from those of each process
            yield from dispatches
            return
        apply_config = capture_jax_config()
        mesh = jax.sharding.Mesh(np.array(self._devices), (DEVICE_AXIS,))
        sharding = (
            jax.NamedSharding(mesh, jax.P(DEVICE_AXIS)) if mesh.size > 1 else self._devices[0]
        )

        def transfer_batches(dispatch: tuple[Batch, int]) -> tuple[Batch, int]:
            with apply_config():
                return jax.device_put(dispatch[0], sharding), dispatch[1]

        with ThreadPoolExecutor(1) as pool:
            yield from pool.map(transfer_batches, dispatches, buffersize=2)

    def _compile_on_devices(self, function: Callable[..., Any], options: dict | None = None) -> Any:
        """Map `function(state, batches, step_count)` over the device axis of `batches`."""

        def call_on_platform(*arguments: Any) -> Any:
            with target_platform(target_platform.value or self._platform):
                return function(*arguments)

        axes: Any = {"in_axes": (None, 0, None), "out_axes": None}
        mapped = jax.pmap(call_on_platform, DEVICE_AXIS, devices=self._devices, **axes)
        if jax.process_count() > 1:
            return mapped
        return CachedJit(
            lambda state, batches, count: mapped(state, batches, count), options=options
        )


def _train_steps(
    algorithm: Algorithm, state: TrainState, batches: Batch, step_count: Array
) -> tuple[TrainState, Array]:
    def take_step(index: Any, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, loss = algorithm.step(carry[0], jax.tree.map(lambda x: x[index], batches))
        return state, carry[1] + loss

    def take_masked_step(index: Array, carry: Any) -> Any:
        return jax.tree.map(partial(jnp.where, index < step_count), take_step(index, carry), carry)

    initial = state, jnp.zeros((), jnp.float32)
    if len(batches.rows) == 1:  # in a loop, XLA's CPU convolution is very slow
        return take_step(0, initial)
    if target_platform.value == "cpu":
        return lax.fori_loop(0, step_count, take_step, initial)
    # The host would wait for an accelerator at each iteration of a loop of dynamic length.
    return lax.fori_loop(0, len(batches.rows), take_masked_step, initial)


def _evaluate_steps(algorithm: Algorithm, weights: Weights, batches: Batch, _: Array) -> Evaluation:
    return lax.map(partial(algorithm.evaluate, weights), batches)
