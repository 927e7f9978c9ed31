"""Executables that are cached across processes, without changing JAX's own settings or caches."""

from jetjax._compile.executables import (
    CachedJit,
    cached_jit,
    target_platform,
    track_shape_inference,
)

__all__ = ["CachedJit", "cached_jit", "target_platform", "track_shape_inference"]
