"""Compilation dominates the suite's run time, so only kernel tests compile with optimization."""

from contextlib import contextmanager
from functools import partial

import jax

# Each option's value in the suite, and XLA's default.
_OPTIONS = {
    "xla_backend_optimization_level": (0, 3),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
}

FAST_COMPILE_FLAGS = " ".join(f"--{name}={value}" for name, (value, _) in _OPTIONS.items())

# Only optimized code is vectorized, and may round the same product in two ways.
jit_optimized = partial(
    jax.jit, compiler_options={name: default for name, (_, default) in _OPTIONS.items()}
)


@contextmanager
def track_compilations():
    """Yield a function that returns the number of compilations since the context was entered."""
    events = []

    def record_event(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield partial(events.count, "/jax/core/compile/backend_compile_duration")
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
