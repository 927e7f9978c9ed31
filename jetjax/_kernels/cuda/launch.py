"""Compiles a Triton kernel to PTX, which needs no GPU, and has XLA launch it."""

import hashlib
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from jetjax._compile import jax_compat
from jetjax._kernels.cuda.selection import MIN_COMPUTE_CAPABILITY

WARP_SIZE = 32

# XLA assembles the PTX for the actual GPU. With the oldest version and architecture that serve,
# that works for any later GPU and CUDA toolkit, whichever of them Triton knows.
_PTX_VERSION = 80

_POINTER_TYPES = {"float32": "*fp32", "int32": "*i32", "bool": "*i8"}


class PtxKernel(NamedTuple):
    """A compiled kernel. Its parameters are the arrays, and then Triton's scratch pointers."""

    name: str
    ptx: str
    parameter_count: int
    shared_bytes: int


def launch_kernel(
    kernel: Any,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    program_count: int,
    warp_count: int,
    **constants: int,
) -> Sequence[jax.Array]:
    """Run `program_count` instances of a `triton.jit` function, and return its outputs.

    The function takes pointers to the row-major `inputs` and `outputs`, and then the `constants`.
    It must write every element of every output.
    """
    dtypes = tuple([x.dtype.name for x in inputs] + [x.dtype.name for x in outputs])
    compiled = compile_to_ptx(kernel, dtypes, warp_count, MIN_COMPUTE_CAPABILITY, **constants)
    unused_scratch = [jax.ShapeDtypeStruct((1,), np.int32)] * (
        compiled.parameter_count - len(dtypes)
    )
    results = jax_compat.call_ptx_kernel(
        compiled.ptx,
        compiled.name,
        inputs,
        [*outputs, *unused_scratch],
        block_count=program_count,
        thread_count=warp_count * WARP_SIZE,
        shared_bytes=compiled.shared_bytes,
    )
    return results[: len(outputs)]


@cache
def compile_to_ptx(
    kernel: Any, dtypes: tuple[str, ...], warp_count: int, capability: int, **constants: int
) -> PtxKernel:
    """Compile `kernel` for pointers to `dtypes`, and for a compute `capability` such as 90."""
    types = [_POINTER_TYPES[x] for x in dtypes] + ["constexpr"] * len(constants)
    signature = dict(zip(kernel.arg_names, types, strict=True))
    # Fused multiply-adds could round dR^2 differently at two sites, and reorder merges.
    options = {"num_warps": warp_count, "enable_fp_fusion": False, "ptx_version": _PTX_VERSION}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants),
        GPUTarget("cuda", capability, WARP_SIZE),
        options,
    )
    # Without the debug sections, which hold source paths. One program may launch several variants
    # of a kernel, so each gets its own name.
    ptx = re.sub(r"(?m)^\s*\.(loc|file)\s.*\n", "", compiled.asm["ptx"].split("\t.section")[0])
    name = f"{compiled.name}_{hashlib.sha256(ptx.encode()).hexdigest()[:8]}"
    parameter_count = len(set(re.findall(rf"\b{compiled.name}_param_\d+", ptx)))
    ptx = re.sub(rf"\b{compiled.name}\b", name, ptx)
    return PtxKernel(name, ptx, parameter_count, compiled.metadata.shared)
