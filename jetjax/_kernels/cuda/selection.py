"""Selects a Triton kernel where it can run and has passed a self-test on this kind of device."""

import logging
import pkgutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from jetjax._compile import disk, executables, jax_compat, target_platform
from jetjax._kernels.dispatch import has_symbolic_shape

logger = logging.getLogger("jetjax")

MIN_COMPUTE_CAPABILITY = 80  # Ampere, the oldest generation that Triton supports
_TEST_LENGTHS = 40, 300  # of the self-test: for one warp per jet, and for several


@dataclass(frozen=True)
class CudaKernel:
    """An operation with a Triton implementation.

    Attributes:
        name: the operation, for messages.
        launcher: "module:function" of the Triton implementation, which is imported on first use.
        reference: the plain JAX implementation, with the same arguments and results.
        make_test_arguments: returns a few jets of a given padded length, as NumPy arrays.
    """

    name: str
    launcher: str
    reference: Callable[..., Any]
    make_test_arguments: Callable[[int], tuple]

    def __call__(self, *arguments: Any) -> Any:
        """Run the Triton kernel in a float32 program for CUDA, and the reference in any other.

        Derivatives and `vmap` take the reference; `map_batch_axes` keeps `vmap` from getting here.
        """
        if not _may_use_cuda(arguments):
            return self.reference(*arguments)
        cuda = partial(_call_if_valid, self)
        call_unbatched = custom_vmap(
            lambda *x: jax_compat.select_at_lowering(cuda, self.reference, *x)
        )

        @call_unbatched.def_vmap
        def _(size: int, is_mapped: Any, *arguments: Any) -> Any:
            in_axes = jax.tree.map(lambda x: 0 if x else None, tuple(is_mapped))
            outputs = jax.vmap(self.reference, in_axes)(*arguments)
            return outputs, jax.tree.map(lambda _: True, outputs)

        call = jax.custom_jvp(lambda *x: call_unbatched(*x))
        call.defjvp(partial(jax.jvp, self.reference))
        return call(*arguments)


@cache
def find_cuda_device() -> Any:
    """Return this process's first NVIDIA GPU, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def _may_use_cuda(arguments: tuple) -> bool:
    if target_platform.value not in (None, "gpu", "cuda") or has_symbolic_shape(arguments):
        return False
    types = [jax.typeof(x) for x in jax.tree.leaves(arguments)]
    is_supported = all(x.size and x.dtype in (np.float32, np.int32, bool) for x in types)
    return is_supported and find_cuda_device() is not None


def _call_if_valid(kernel: CudaKernel, *arguments: Any) -> Any:
    function = pkgutil.resolve_name(kernel.launcher) if is_valid(kernel) else kernel.reference
    return function(*arguments)


@cache
def is_valid(kernel: CudaKernel) -> bool:
    """Return whether `kernel` passes its self-test, and log the reason if it does not."""
    device = find_cuda_device()
    try:
        # The caller is being traced. A new thread starts outside every trace and context.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(_run_self_test, kernel, device).result()
    except Exception as error:  # Triton, ptxas, XLA and the driver each have their own types
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if isinstance(error, ModuleNotFoundError):
            reason += "; install jetjax with its cuda extra"
        message = "%s uses the slower reference implementation on %s (%s)"
        logger.warning(message, kernel.name, device.device_kind, reason)
        executables.failed_kernels.add(kernel.name)
        return False
    return True


def _run_self_test(kernel: CudaKernel, device: Any) -> None:
    """Raise unless the Triton kernel equals the reference. A pass is remembered on disk."""
    if 10 * float(device.compute_capability) < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(f"Triton needs compute capability 8.0, got {device.compute_capability}")
    launcher = pkgutil.resolve_name(kernel.launcher)
    triton_version = pkgutil.resolve_name("triton:__version__")
    path = disk.get_entry_path(
        (
            kernel.name,
            kernel.launcher,
            triton_version,
            device.device_kind,
            device.client.platform_version,
        )
    )
    if disk.read_entry(path):
        return
    for length in _TEST_LENGTHS:
        arguments = jax.device_put(kernel.make_test_arguments(length), device)
        actual = jax.jit(launcher)(*arguments)
        expected = jax.jit(kernel.reference)(*arguments)
        is_close = jax.tree.map(partial(np.allclose, rtol=1e-3, atol=1e-3), actual, expected)
        if not jax.tree.all(is_close):
            raise RuntimeError(f"the kernel disagrees with the reference at padded length {length}")
    disk.write_entry(path, b"passed")
