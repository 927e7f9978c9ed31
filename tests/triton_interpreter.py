"""Runs the Triton kernels on a CPU, through the same selection and launch code as on a GPU.

`conftest.py` sets TRITON_INTERPRET before Triton is imported, unless there is a GPU.
"""

import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import jax
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from jetjax._compile import target_platform
from jetjax._kernels.cuda import selection

_LOCK = (
    threading.Lock()
)  # the interpreter has global state, and pmap calls back from several threads
_ELEMENT_TYPES = {"float32": tl.float32, "int32": tl.int32, "bool": tl.int8}


def make_pointer(array):
    dtype = tl.pointer_type(_ELEMENT_TYPES[array.dtype.name])
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), dtype), dtype)


def interpret_kernel(launches, kernel, inputs, outputs, *, program_count, warp_count, **constants):
    def run_programs(*inputs):
        launches.append(kernel.__name__)
        # A value that the kernel fails to write would show.
        results = [np.full(x.shape, -77, x.dtype) for x in outputs]
        arrays = [*(np.array(x, order="C") for x in inputs), *results]
        with np.errstate(all="ignore"), _LOCK:
            kernel[(program_count,)](*map(make_pointer, arrays), **constants)
        return results

    return jax.pure_callback(run_programs, outputs, *inputs)


@contextmanager
def emulate_cuda():
    """Treat the CPU as a GPU whose kernels have passed. Yields the list of kernels launched."""
    launches = []
    device = SimpleNamespace(compute_capability="9.0", device_kind="emulated GPU")
    with (
        patch.object(selection, "find_cuda_device", lambda: device),
        patch.object(selection, "is_valid", lambda kernel: True),
        patch("jetjax._compile.jax_compat._is_lowering_for_cuda", lambda context: True),
        patch("jetjax._kernels.cuda.launch.launch_kernel", partial(interpret_kernel, launches)),
        target_platform("cuda"),
    ):
        yield launches
