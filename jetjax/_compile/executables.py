"""`cached_jit`: `jax.jit` with an executable cache on disk.

JAX's persistent cache is a global setting that also stores the user's unrelated programs, and a
hit in it still costs tracing and lowering.
"""

import ctypes
import importlib.metadata
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, update_wrapper
from pathlib import Path
from platform import libc_ver
from typing import Any

import jax
import jax.numpy as jnp

from jetjax._compile import disk, jax_compat

# Under `with target_platform(name)`, each kernel traces only its implementation for that platform.
target_platform = jax.make_user_context(None)

# The operations whose GPU kernel has failed its self-test in this process.
failed_kernels: set[str] = set()


class ShapeInference:
    """A trace that needs only shapes, in which cached functions return zeros without tracing.

    Attributes:
        calls: each cached function that was called, with its static arguments.
    """

    def __init__(self, inputs: Any) -> None:
        self.trace_state = jax_compat.get_trace_state()
        self.calls = list[Hashable]()
        self._kernel_outputs = jax.tree.leaves(inputs)

    def is_kernel_output(self, arrays: Any) -> bool:
        """Return whether `arrays` derive from the inputs through cached functions alone."""
        tracers = (x for x in jax.tree.leaves(arrays) if isinstance(x, jax.core.Tracer))
        return all(any(x is known for known in self._kernel_outputs) for x in tracers)

    def record_call(self, call: Hashable, arguments: Any, output_shapes: Any) -> Any:
        """Record `call`, and return placeholders for its outputs."""
        outputs = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), output_shapes)
        self.calls.append(call)
        if self.is_kernel_output(arguments):
            self._kernel_outputs += jax.tree.leaves(outputs)
        return outputs


_SHAPE_INFERENCE: ContextVar[ShapeInference | None] = ContextVar("shape_inference", default=None)


@contextmanager
def track_shape_inference(inputs: Any) -> Iterator[ShapeInference]:
    """Use within `jax.eval_shape`. A nested `jit` is still traced in full."""
    inference = ShapeInference(inputs)
    token = _SHAPE_INFERENCE.set(inference)
    try:
        yield inference
    finally:
        _SHAPE_INFERENCE.reset(token)


class CachedJit:
    """A jitted function whose executables are cached on disk.

    Under `jit`, `vmap`, `grad` or a mesh, and on several devices, it is a plain `jax.jit`.

    Args:
        function: if it is defined at the top level of a jetjax module, its name is the cache key,
            so a hit needs no tracing. Otherwise the key is its lowered program.
        static: the names of its static arguments.
        options: XLA compiler options. Those that the installed XLA lacks are ignored.
    """

    def __init__(
        self, function: Callable[..., Any], static: Sequence[str] = (), options: dict | None = None
    ) -> None:
        update_wrapper(self, function)
        self._function = function
        self._signature = inspect.signature(function)
        self._static_names = tuple(static)
        self._options = options
        name = f"{function.__module__}.{getattr(function, '__qualname__', '<closure>')}"
        self._name = name if name.startswith("jetjax.") and "<" not in name else None
        self._jitted: Any = None
        self._executables: dict[Hashable, Any] = {}
        self._output_shapes: dict[Hashable, Any] = {}
        self._compile_lock = threading.Lock()

    def __reduce__(self) -> str | tuple:
        """Pickle a decorated top-level function by reference, and any other without its caches."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self._function, self._static_names, self._options)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_jitted().lower(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._signature.bind(*args, **kwargs).arguments
        static = {name: arguments.pop(name) for name in self._static_names if name in arguments}
        leaves, structure = jax.tree.flatten(arguments)
        inference = _SHAPE_INFERENCE.get()
        if inference and inference.trace_state != jax_compat.get_trace_state():
            inference = None
        shardings = {x.sharding for x in leaves if _is_concrete_array(x) and x.committed}
        is_traced = not inference and any(isinstance(x, jax.core.Tracer) for x in leaves)
        if is_traced or _needs_plain_jit(shardings):
            return self._get_jitted()(**arguments, **static)

        device = _select_device(shardings)
        platform = target_platform.value or device.platform
        precision = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision
        settings = repr(static), platform, *precision
        signature = settings, structure, *map(_get_abstract_type, leaves)
        if inference:
            with target_platform(platform):
                output_shapes = self._infer_output_shapes(signature, arguments | static)
            return inference.record_call((self, settings), arguments, output_shapes)
        key = signature, device, bool(shardings)
        if key not in self._executables:
            with target_platform(platform), self._compile_lock:
                if key not in self._executables:  # another thread may have compiled it
                    self._executables[key] = self._load_or_compile(key, device, arguments | static)
        return self._executables[key](**arguments)

    def _get_jitted(self) -> Any:
        # Deferred, because filtering the options compiles, which a cache hit should not.
        if self._jitted is None:
            options = self._options and jax_compat.filter_compiler_options(self._options)
            self._jitted = jax.jit(
                self._function, static_argnames=self._static_names, compiler_options=options
            )
        return self._jitted

    def _infer_output_shapes(self, signature: Hashable, arguments: dict[str, Any]) -> Any:
        if signature not in self._output_shapes:
            path = disk.get_entry_path((self._name, signature)) if self._name else None
            shapes = _load_entry(path, pickle.loads) if path else None
            if shapes is None:
                shapes = self._get_jitted().eval_shape(**arguments)
                if path:
                    disk.write_entry(path, pickle.dumps(shapes))
            self._output_shapes[signature] = shapes
        return self._output_shapes[signature]

    def _load_or_compile(self, key: Hashable, device: Any, arguments: dict[str, Any]) -> Any:
        trace = cache(lambda: self._get_jitted().trace(**arguments))
        lower = cache(lambda: trace().lower())
        if not jax_compat.can_serialize_executables():
            return lower().compile()
        identity: object = self._name
        if not self._name:
            text = lower().as_text()
            if "callback" in text:  # it holds a pointer into this process
                return lower().compile()
            identity = text, pickle.dumps(list(_iterate_constants(trace().jaxpr)))
        entry_key = identity, key, self._options, _describe_device(device)
        path = disk.get_entry_path(entry_key)

        def deserialize_executable(content: bytes) -> Any:
            return jax_compat.deserialize_and_load(*pickle.loads(content), device.client, [device])

        executable = _load_entry(path, deserialize_executable)
        if executable is None:
            lower()  # runs the self-tests
            if failed_kernels:
                # The failure may be transient, so only a process that has it too gets this entry.
                path = disk.get_entry_path((entry_key, sorted(failed_kernels)))
                executable = _load_entry(path, deserialize_executable)
        if executable is None:
            # XLA omits the machine code when it serializes an executable from JAX's own cache.
            with jax_compat.enable_compilation_cache(False):
                executable = lower().compile()
            with suppress(Exception):  # not every backend or pytree can be serialized
                disk.write_entry(path, pickle.dumps(jax_compat.serialize(executable)))
            if libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)  # else the compiler's freed memory stays resident
        return executable


def cached_jit(*static_names: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that jits a function with these static arguments and caches it on disk."""
    return partial(CachedJit, static=static_names)


def _needs_plain_jit(shardings: set) -> bool:
    """Return whether a debug mode is on, or the call may use several devices."""
    config = jax.config
    if config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs:
        return True
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return has_mesh or len({device for x in shardings for device in x.device_set}) > 1


def _load_entry(path: Path, deserialize: Callable[[bytes], Any]) -> Any:
    """Return the deserialized entry, or None. Any failure to load is a cache miss."""
    content = disk.read_entry(path)
    if content:
        with suppress(Exception):
            return deserialize(content)
    return None


@cache
def _describe_device(device: Any) -> tuple[object, ...]:
    triton_version = None
    if device.platform == "gpu":  # its executables may contain Triton kernels
        with suppress(importlib.metadata.PackageNotFoundError):
            triton_version = importlib.metadata.version("triton")
    # A program's block sizes follow from the memory limit, which a job can lower.
    memory_limit = (device.memory_stats() or {}).get("bytes_limit")
    return device.device_kind, device.client.platform_version, triton_version, memory_limit


def _iterate_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield all constants. Large ones are stored in the executable, but are not in its text."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        for subjaxpr in jax_compat.iterate_subjaxprs(equation):
            yield from _iterate_constants(subjaxpr)


def _is_concrete_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _get_abstract_type(value: Any) -> tuple:
    aval = jax.typeof(value)
    return aval.shape, aval.dtype, aval.weak_type


def _select_device(shardings: set) -> Any:
    """Return the device of the committed arrays, or else the default device."""
    if shardings:
        return next(iter(next(iter(shardings)).device_set))
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
