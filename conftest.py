"""Configuration for every test, doctests included."""

import gc
import os

import jax
import pytest

from tests.compiling import FAST_COMPILE_FLAGS

collect_ignore_glob = ["tests/make_*_fixture.py"]  # they need the peers

os.environ.setdefault("XLA_FLAGS", FAST_COMPILE_FLAGS)  # commands that tests start inherit this
gc.set_threshold(50_000)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "gpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(autouse=True)
def _freeze_gc():
    """JAX's caches hold millions of objects, which every full collection would traverse again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _shared_cache_directory(tmp_path_factory):
    """One disk cache for all workers and commands, and never the user's own."""
    base = tmp_path_factory.getbasetemp()
    directory = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    os.environ["JETJAX_CACHE_DIR"] = directory
    directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", directory)
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
