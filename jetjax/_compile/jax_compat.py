"""Every private or experimental JAX or XLA name that jetjax uses.

A release may drop any of them. Each is therefore optional: a missing name is None or has a
fallback, and its caller takes a slower path with the same result.
"""

import copyreg
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

_PTX_CUSTOM_CALL = "__gpu$xla.gpu.ptx"
_SINGLE_KERNEL_ATTRIBUTES = {"xla_cpu_small_call": "true", "inlineable": "false"}

# Compiler options for the CPU. Pass them through `filter_compiler_options`.
UNOPTIMIZED_OPTIONS = {"xla_backend_optimization_level": 0}
WIDE_VECTOR_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def _resolve_name(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return None


# A thread-local context manager; the public switch applies to all threads.
enable_compilation_cache = _resolve_name("jax._src.config:enable_compilation_cache")
serialize = _resolve_name("jax.experimental.serialize_executable:serialize")
deserialize_and_load = _resolve_name("jax.experimental.serialize_executable:deserialize_and_load")
# Two calls compare equal only within one trace. Those of the fallback never do.
get_trace_state = _resolve_name("jax.extend.core:get_opaque_trace_state") or object
dce_jaxpr = _resolve_name("jax.interpreters.partial_eval:dce_jaxpr")
_set_xla_metadata = _resolve_name("jax.experimental.xla_metadata:set_xla_metadata")
_Primitive = _resolve_name("jax.extend.core:Primitive")
_register_lowering = _resolve_name("jax.interpreters.mlir:register_lowering")
_lower_function = _resolve_name("jax.interpreters.mlir:lower_fun")

# JAX compares this singleton by identity, but unpickles a copy. The outputs of a cached executable
# would then have types that no cotangent matches.
_AUTO_LAYOUT_NAME = "jax._src.layout:AutoLayout"
if (_auto_layout := _resolve_name(_AUTO_LAYOUT_NAME)) is not None:
    copyreg.pickle(type(_auto_layout), lambda _: (pkgutil.resolve_name, (_AUTO_LAYOUT_NAME,)))


def can_serialize_executables() -> bool:
    """Return whether the three names that the executable cache needs all exist."""
    return all(x is not None for x in (enable_compilation_cache, serialize, deserialize_and_load))


def iterate_subjaxprs(equation: Any) -> Iterator[Any]:
    """Yield the jaxprs among the parameters of a jaxpr equation, such as a loop's body."""
    for parameter in equation.params.values():
        for value in parameter if isinstance(parameter, tuple) else (parameter,):
            if hasattr(value, "eqns"):
                yield value


def get_branch_platforms(equation: Any) -> tuple[tuple[str, ...] | None, ...] | None:
    """Return the platforms of each branch of a `lax.platform_dependent`; None for other equations.

    The default branch has None for its platforms.
    """
    return equation.params.get("branches_platforms")


def filter_compiler_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that the installed XLA accepts."""
    return {name: value for name, value in options.items() if _accepts_option(name, value)}


@cache
def _accepts_option(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x, compiler_options={name: value}).lower(np.float32(0)).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def can_compile_single_kernel() -> bool:
    """Return whether `mark_as_single_kernel` is available."""
    return _set_xla_metadata is not None


def mark_as_single_kernel(results: Any) -> Any:
    """Have XLA compile the `jit` call that returned `results` to one CPU function.

    A release that does not know these attributes ignores them, and interprets the loops.
    """
    return _set_xla_metadata(results, **_SINGLE_KERNEL_ATTRIBUTES)


def call_ptx_kernel(
    ptx: str,
    kernel_name: str,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    block_count: int,
    thread_count: int,
    shared_bytes: int,
) -> Sequence[jax.Array]:
    """Launch a PTX kernel with pointers to `inputs` and then to `outputs`, which are not zeroed.

    If XLA lacks the custom call, compilation raises `JaxRuntimeError`.
    """
    # The configuration is an MLIR dictionary, whose strings escape bytes as two hex digits.
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in ptx.encode()
    )
    config = (
        f'{{name = "{kernel_name}", kernel_type = "ptx", kernel_data = "{escaped}", '
        f"grid_x = {block_count}, grid_y = 1, grid_z = 1, "
        f"block_x = {thread_count}, block_y = 1, block_z = 1, shared_mem_bytes = {shared_bytes}}}"
    )
    call = jax.ffi.ffi_call(
        _PTX_CUSTOM_CALL, outputs, custom_call_api_version=2, legacy_backend_config=config
    )
    return call(*inputs)


def select_at_lowering(
    cuda: Callable[..., Any], reference: Callable[..., Any], *arguments: Any
) -> Any:
    """Return `cuda(*arguments)` in a program for CUDA, and otherwise `reference(*arguments)`.

    Unlike `lax.platform_dependent`, this gives `jax.export` the reference, and traces `cuda` only
    if it is lowered. It has no rule for `vmap` or `grad`. Neither function may close over tracers.
    """
    if not all((_Primitive, _register_lowering, _lower_function)):
        return reference(*arguments)
    leaves, structure = jax.tree.flatten(arguments)

    def call_on_leaves(function: Callable[..., Any], *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    jaxpr, shapes = jax.make_jaxpr(reference, return_shape=True)(*arguments)
    results = _create_selection_primitive().bind(
        *leaves,
        cuda=partial(call_on_leaves, cuda),
        reference=partial(call_on_leaves, reference),
        output_types=tuple(jaxpr.out_avals),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@cache
def _create_selection_primitive() -> Any:
    def lower_selection(context: Any, *operands: Any, **params: Any) -> Any:
        function = params["cuda" if _is_lowering_for_cuda(context) else "reference"]
        return _lower_function(function, multiple_results=True)(context, *operands)

    primitive = _Primitive("cuda_or_reference")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, **params: params["output_types"])
    primitive.def_impl(
        lambda *arrays, **params: jax.jit(partial(primitive.bind, **params))(*arrays)
    )
    _register_lowering(primitive, lower_selection)
    return primitive


def _is_lowering_for_cuda(context: Any) -> bool:
    try:
        module = context.module_context
        return tuple(module.platforms) == ("cuda",) and not module.lowering_parameters.for_export
    except AttributeError:
        return False
