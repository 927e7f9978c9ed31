"""The executable cache: later processes hit it, and no error in it changes a result."""

import os
import pickle
import shutil
import sys
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import features
from jetjax._compile import CachedJit, disk, executables, jax_compat
from jetjax._runtime.locks import make_temporary_name
from tests.commands import start_process, wait_for_process
from tests.compiling import track_compilations
from tests.toys import make_toy_jets

INPUT = np.arange(4, dtype=np.float32)

COUNT_COMPILATIONS_SCRIPT = """
import jax, jetjax
from tests.toys import make_toy_jets

initial_config, events = dict(jax.config.values), []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
taus = jetjax.compute(lambda jets: jetjax.features.nsubjettiness_ratio(jets, 2), make_toy_jets(30))
assert initial_config == jax.config.values
print(sum("compile_duration" in x or "to_mlir" in x for x in events), taus.tolist())
"""


@pytest.fixture
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("JETJAX_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def count_compilations(factor=2):
    """Count those of a call with an empty in-memory cache, as in a new process."""
    with track_compilations() as get_count:
        assert_array_equal(CachedJit(lambda x: factor * x)(INPUT), factor * INPUT)
    return get_count()


def run_script(script):
    return wait_for_process(start_process(sys.executable, "-c", script))


def test_second_process_skips_lowering_and_leaves_jax_config(cache_directory, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    first, second = (run_script(COUNT_COMPILATIONS_SCRIPT).split(" ", 1) for _ in range(2))
    assert int(first[0]) > 0
    assert second == ["0", first[1]]


def test_different_shardings_on_one_device_share_an_executable(cache_directory):
    """A training state starts replicated over a mesh, and comes back from the step without one."""
    device = jax.devices()[0]
    replicated = jax.NamedSharding(jax.sharding.Mesh([device], "devices"), jax.P())
    on_mesh, on_device = jax.device_put((INPUT, INPUT), (replicated, device))
    add = CachedJit(lambda x, y: x + y)
    with track_compilations() as get_count:
        assert_array_equal(add(on_mesh, on_device), add(on_device, on_device))
    assert get_count() == 1


def test_output_of_a_loaded_executable_can_be_differentiated(cache_directory):
    def double(x):
        return 2 * x

    values = np.ones((3, 5), np.float32)
    CachedJit(double)(values)
    outputs = CachedJit(double)(values)  # another wrapper, so it loads the entry
    assert jax.typeof(outputs) == jax.typeof(values)
    gradient = jax.jit(jax.grad(lambda x: (np.ones((1, 3), np.float32) @ x).sum()))(outputs)
    assert_array_equal(gradient, values)


def test_cache_key_includes_code_and_constants(cache_directory):
    assert [count_compilations(2), count_compilations(3), count_compilations(2)] == [1, 1, 0]
    for table in (np.arange(5000.0), np.arange(5000.0)[::-1].copy()):
        assert_array_equal(CachedJit(lambda x, table=table: x + table)(np.float32(1)), table + 1)


def test_entry_is_complete_when_jax_cache_has_the_program(cache_directory, monkeypatch):
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    script = "import jetjax; print(jetjax.features.cloud(jetjax.Jets.from_p4([[3, 4, 0, 5]])).mask)"
    for _ in range(2):  # as after an upgrade, which leaves most programs unchanged
        shutil.rmtree(cache_directory, ignore_errors=True)
        run_script(script)
    assert list(cache_directory.iterdir())
    assert run_script(script) == "[ True]\n"


def flip_bit(content):
    return content[:-200] + bytes([content[-200] ^ 1]) + content[-199:]


@pytest.mark.parametrize("corrupt", [flip_bit, lambda x: x[: len(x) // 2], lambda x: b""])
def test_corrupt_entry_is_replaced(cache_directory, corrupt):
    count_compilations()
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert [count_compilations(), count_compilations()] == [1, 0]


@pytest.mark.parametrize("content", [b"not a pickle", pickle.dumps((b"", None, None))])
def test_unloadable_entry_with_valid_checksum_is_a_miss(cache_directory, content):
    count_compilations()
    (path,) = cache_directory.iterdir()
    disk.write_entry(path, content)
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_call_under_mesh_does_not_affect_later_calls(cache_directory):
    def negate_input(x):
        return -x

    # A function of jetjax's own is cached by name, and so not by its lowered program.
    negate_input.__module__, negate_input.__qualname__ = "jetjax.example", "negate_input"
    with jax.set_mesh(jax.make_mesh((2,), ("devices",))):
        assert_array_equal(CachedJit(negate_input)(INPUT), -INPUT)
        assert_array_equal(CachedJit(negate_input)(INPUT), -INPUT)
    assert_array_equal(CachedJit(negate_input)(INPUT), -INPUT)


def test_entry_copied_to_another_key_is_not_loaded(cache_directory):
    count_compilations(2)
    count_compilations(3)
    first, second = cache_directory.iterdir()
    first.write_bytes(second.read_bytes())
    assert count_compilations(2) + count_compilations(3) == 1


def test_entry_writable_by_another_user_is_not_loaded(cache_directory, monkeypatch):
    count_compilations()
    next(cache_directory.iterdir()).chmod(0o666)
    assert [count_compilations(), count_compilations()] == [1, 0]
    other_uid = os.getuid() + 1
    monkeypatch.setattr("os.getuid", lambda: other_uid)
    assert count_compilations() == 1


def test_unwritable_cache_falls_back_to_compilation(cache_directory):
    cache_directory.write_text("not a directory")
    assert [count_compilations(), count_compilations()] == [1, 1]


def test_missing_serialization_api_falls_back_to_compilation(cache_directory, monkeypatch):
    monkeypatch.setattr(jax_compat, "serialize", None)
    count_compilations()
    assert not cache_directory.exists()


def test_unknown_compiler_option_is_ignored(cache_directory):
    assert_array_equal(CachedJit(lambda x: -x, options={"xla_no_such_option": 1})(INPUT), -INPUT)


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("_describe_cpu", lambda: "flags: sse2"),
        ("_is_source_file", lambda path: path.name == "errors.py"),
    ],
)
def test_cache_key_includes_cpu_and_source(cache_directory, monkeypatch, name, replacement):
    count_compilations()
    monkeypatch.setattr(disk, name, replacement)
    monkeypatch.setattr(disk, "_describe_environment", disk._describe_environment.__wrapped__)
    assert count_compilations() == 1


def test_cache_evicts_oldest_entry_above_max_bytes(cache_directory, monkeypatch):
    count_compilations(2)
    (oldest,) = cache_directory.iterdir()
    os.utime(oldest, (0, 0))
    monkeypatch.setattr(disk, "_MAX_BYTES", 1.5 * oldest.stat().st_size)
    assert [count_compilations(3), count_compilations(3), oldest.exists()] == [1, 0, False]


def test_eviction_deletes_only_cache_entries(cache_directory, monkeypatch):
    count_compilations(2)
    (entry_path,) = cache_directory.iterdir()
    user_files = [cache_directory / name for name in ("matmul.cu", "tmpab12cd34", "0" * 64)]
    abandoned, in_progress = (
        cache_directory / make_temporary_name(entry_path.name) for _ in range(2)
    )
    for path in (*user_files, abandoned, in_progress):
        path.write_text("content")
    for path in (*user_files, abandoned):
        os.utime(path, (0, 0))
    monkeypatch.setattr(disk, "_MAX_BYTES", 0)
    count_compilations(3)
    assert set(cache_directory.iterdir()) == {*user_files, in_progress}


def test_executable_with_failed_kernel_is_reused_only_after_the_same_failure(
    cache_directory, monkeypatch
):
    monkeypatch.setattr(executables, "failed_kernels", {"clustering"})
    assert [count_compilations(), count_compilations()] == [1, 0]
    executables.failed_kernels.clear()
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_cache_key_includes_device_memory_limit():
    devices = [
        Mock(device_kind="H100", memory_stats={"bytes_limit": limit}.copy)
        for limit in (2**36, 2**36, 2**32)
    ]
    for device in devices:
        device.client.platform_version = "13"
    first, same, smaller = map(executables._describe_device, devices)
    assert first == same != smaller


def test_decorated_feature_is_pickled_by_reference():
    assert isinstance(features.cloud, CachedJit)
    assert pickle.loads(pickle.dumps(features.cloud)) is features.cloud


def scale_input(x, factor):
    return x * int(factor)


def test_wrapper_is_pickled_after_compilation():
    wrapper = CachedJit(scale_input, static=["factor"])
    wrapper(INPUT, "2")
    assert_array_equal(pickle.loads(pickle.dumps(wrapper))(INPUT, "3"), 3 * INPUT)


def test_clustering_executable_is_shared_by_features_and_smaller_inputs():
    jets = make_toy_jets(1000, slots=40)
    masks = jetjax.compute(lambda x: features.soft_drop(x).mask, jets)
    with track_compilations() as get_count:
        first_masks = jetjax.compute(lambda x: features.soft_drop(x).mask, jets[:10])
        jetjax.compute(lambda x: features.cluster(x, "antikt", "wta", 0.3), jets)
    assert get_count() == 0
    assert_array_equal(first_masks, masks[:10])


def test_feature_accepts_constant_jets_under_jit():
    jets = make_toy_jets(1)
    result = jax.jit(lambda: features.nsubjettiness(jets[0], 1, 2.0))()
    assert_allclose(result, features.nsubjettiness(jets, 1, 2.0)[0], rtol=1e-5)
