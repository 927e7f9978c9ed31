"""The Triton kernels against their references: on a GPU if there is one, and else interpreted."""

import logging
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jetjax import features
from jetjax._compile import executables, target_platform
from jetjax._kernels import clustering, one_pass
from jetjax._kernels.clustering.definitions import JetDefinition, SphericalDefinition
from jetjax._kernels.cuda import selection
from tests.toys import make_toy_jets

pytest.importorskip("triton")

from tests.triton_interpreter import emulate_cuda

HAS_GPU = selection.find_cuda_device() is not None
JETS = make_toy_jets(4, slots=9)
CUDA_DEVICE = SimpleNamespace(
    compute_capability="9.0", device_kind="mock GPU", client=SimpleNamespace(platform_version="13")
)


def run_kernel_and_reference(function, *arguments, transform=jax.jit):
    """Return the results with the Triton kernels, and with the reference implementations."""
    with nullcontext(["on the GPU"]) if HAS_GPU else emulate_cuda() as launches:
        actual = jax.device_get(transform(lambda *x: function(*x))(*arguments))
    assert launches
    with target_platform("reference"):
        return actual, jax.device_get(transform(lambda *x: function(*x))(*arguments))


def assert_same_trees(actual, expected):
    assert_array_equal(actual[:2], expected[:2])
    assert_allclose(actual[2], expected[2], rtol=2e-3, atol=1e-9)


def make_definitions(*definitions, definition_type=JetDefinition):
    power, winner_takes_all, radius = map(np.array, zip(*definitions, strict=True))
    return definition_type(power.astype("f"), winner_takes_all, radius.astype("f") ** 2)


@pytest.mark.parametrize("definition_type", [JetDefinition, SphericalDefinition])
def test_clustering_equals_reference_for_every_definition_with_holes(definition_type):
    definitions = [
        (power, winner_takes_all, radius)
        for power in (1, 0, -1, 0.5, -2)
        for winner_takes_all in (False, True)
        for radius in (np.inf, 0.15)
    ]
    jets = make_toy_jets(len(definitions), slots=13, seed=1)
    mask = jets.mask & (np.random.default_rng(0).random(jets.mask.shape) < 0.8)
    p4 = np.where(mask[..., None], jets.p4, np.nan)
    p4[::3, 0] = 0, 0, -5, 5  # along the beam
    arguments = p4, mask, make_definitions(*definitions, definition_type=definition_type)
    actual, expected = run_kernel_and_reference(clustering.cluster_jets, *arguments)
    assert_same_trees(actual, expected)
    assert ((expected[1] == np.arange(13)).sum(axis=1) > 1).any()  # several inclusive jets


def test_clustering_breaks_exact_ties_as_reference_does():
    """Copies and mirror images tie exactly, however an implementation rounds."""
    generator = np.random.default_rng(2)
    momenta = np.float32([[8, 0, 0, 8], [16, 0, 0, 16], [8, 2, 0, 9], [8, -2, 0, 9], [8, 0, 3, 9]])
    definitions = [(power, False, radius) for power in (1, 0, -1) for radius in (np.inf, 0.1)] * 2
    p4 = momenta[generator.integers(0, len(momenta), (len(definitions), 13))]
    mask = generator.random(p4.shape[:2]) < 0.7
    arguments = p4, mask, make_definitions(*definitions)
    assert_same_trees(*run_kernel_and_reference(clustering.cluster_jets, *arguments))


@pytest.mark.parametrize("length", [1, 2, 33, 600])
def test_clustering_takes_zero_to_two_constituents_at_any_length(length):
    p4, mask = np.zeros((4, length, 4), "f"), np.zeros((4, length), bool)
    p4[:, 0], p4[:, -1] = [3, 4, 0, 5], [12, 5, 0, 13]
    mask[1, 0] = mask[2, -1] = mask[3, 0] = mask[3, -1] = True
    arguments = p4, mask, make_definitions(*[(1, False, np.inf)] * 4)
    assert_same_trees(*run_kernel_and_reference(clustering.cluster_jets, *arguments))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_clustering_terminates_with_a_complete_tree_on_non_finite_momenta(value):
    jets = replace(JETS, p4=jnp.asarray(JETS.p4).at[:, 1::2].set(value).at[0].set(value))
    actual, _ = run_kernel_and_reference(features.cluster, jets)
    for rank, mask in zip(actual.rank, JETS.mask, strict=True):
        assert sorted(rank[mask]) == list(range(mask.sum()))


@pytest.mark.parametrize(
    "transform", [lambda x: jax.jit(jax.vmap(x)), jax.pmap], ids=["vmap", "pmap"]
)
def test_clustering_under_vmap_and_pmap(transform):
    jets = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:])[: jax.local_device_count()], JETS)
    assert_same_trees(*run_kernel_and_reference(features.cluster, jets, transform=transform))


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["kt", "onepass"])
def test_value_and_gradient_equal_reference(axes):
    def sum_tau(p4):
        return features.nsubjettiness(replace(JETS, p4=p4), 2, axes=axes).sum()

    actual, expected = run_kernel_and_reference(jax.value_and_grad(sum_tau), JETS.p4)
    jax.tree.map(partial(assert_allclose, rtol=1e-3, atol=1e-6), actual, expected)
    assert abs(expected[1]).max() > 1e-4


@pytest.mark.slow
def test_one_pass_axes_equal_reference_for_several_orders_and_exponents():
    jets = JETS.where(np.arange(9) < np.array([0, 2, 9, 9])[:, None])
    function = partial(features.nbody_basis, m=4, axes="onepass")
    assert_allclose(*run_kernel_and_reference(function, jets), rtol=2e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [*clustering.KERNELS.values(), one_pass.optimize_axes], ids=lambda x: x.name
)
@pytest.mark.parametrize("length", selection._TEST_LENGTHS)
def test_kernel_equals_reference_on_the_jets_of_its_self_test(kernel, length):
    actual, expected = run_kernel_and_reference(kernel, *kernel.make_test_arguments(length))
    assert_allclose(actual, expected, rtol=3e-4, atol=3e-4)  # a third of the self-test's tolerance


def test_kernel_falls_back_to_reference_under_plain_vmap():
    arguments = one_pass.optimize_axes.make_test_arguments(12)
    with emulate_cuda() as launches:
        batched = jax.tree.map(lambda x: x[None], arguments)
        actual = jax.jit(jax.vmap(one_pass.optimize_axes))(*batched)
        expected = jax.jit(one_pass.optimize_axes.reference)(*arguments)
    assert_allclose(np.array(actual)[:, 0], expected, rtol=1e-3)
    assert not launches


def compile_all_kernels():
    from jetjax._kernels.clustering.cuda import cluster_kernel
    from jetjax._kernels.cuda import launch
    from jetjax._kernels.one_pass.cuda import one_pass_kernel

    cluster_dtypes = "float32", "bool", "float32", "int32", "int32", "float32"
    cases = [
        (cluster_kernel, cluster_dtypes, {"IS_SPHERICAL": False}),
        (cluster_kernel, cluster_dtypes, {"IS_SPHERICAL": True}),
        (
            one_pass_kernel,
            ("float32",) * 3 + ("int32", "float32"),
            {"AXIS_COUNT": 3, "ROW_COUNT": 4},
        ),
    ]
    sizes = [(1, {"LENGTH": 50, "LANE_COUNT": 64}), (4, {"LENGTH": 400, "LANE_COUNT": 512})]
    for capability, (kernel, dtypes, constants), (warp_count, lengths) in product(
        (80, 90), cases, sizes
    ):
        compiled = launch.compile_to_ptx(
            kernel, dtypes, warp_count, capability, **lengths, **constants
        )
        assert f".target sm_{capability}" in compiled.ptx
        assert f".entry {compiled.name}(" in compiled.ptx
        assert compiled.parameter_count == compiled.ptx.count(".param .u64") >= len(dtypes)
        assert ".file" not in compiled.ptx


def test_kernels_compile_to_ptx_for_ampere_and_hopper():
    program = "from tests.test_cuda_kernels import compile_all_kernels; compile_all_kernels()"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.fixture
def mock_gpu(monkeypatch):
    """A GPU whose kernels have passed, and a launcher that leaves its name in the program."""

    def launch_kernel(kernel, inputs, outputs, **_):
        return jax.ffi.ffi_call("mock_triton_launch", outputs)(*inputs)

    monkeypatch.setattr(selection, "find_cuda_device", lambda: CUDA_DEVICE)
    monkeypatch.setattr(selection, "is_valid", lambda kernel: True)
    monkeypatch.setattr("jetjax._kernels.cuda.launch.launch_kernel", launch_kernel)


def cluster_momenta(p4):
    definition = make_definitions(*[(1, False, np.inf)] * len(p4))
    definition = JetDefinition(*(x if x.dtype == bool else x.astype(p4.dtype) for x in definition))
    return clustering.cluster_jets(p4, p4[..., 3] > 0, definition)


@pytest.mark.parametrize(
    ("platform", "dtype", "expected"),
    [("cuda", "f4", True), ("cuda", "f8", False), ("tpu", "f4", False), ("cpu", "f4", False)],
)
def test_only_float32_on_cuda_launches_the_kernel(mock_gpu, platform, dtype, expected):
    with jax.enable_x64():
        traced = jax.jit(lambda x: cluster_momenta(x)).trace(JETS.p4.astype(dtype))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("mock_triton_launch" in text) == expected
    assert ("stablehlo.while" in text) != expected


def test_export_for_cuda_contains_the_reference(mock_gpu):
    exported = jax.export.export(jax.jit(lambda x: cluster_momenta(x)), platforms=["cuda"])(JETS.p4)
    assert "mock_triton_launch" not in exported.mlir_module()


def add_one(values):
    return values + 1


def add_two(values):
    return values + 2


def call_unknown_target(values):
    return jax.ffi.ffi_call("dropped_by_xla", jax.ShapeDtypeStruct((3,), "f"))(values)


@pytest.mark.parametrize(
    ("launcher", "capability", "reason"),
    [
        (f"{__name__}:add_one", "9.0", None),
        (f"{__name__}:add_two", "9.0", "disagrees with the reference"),
        (f"{__name__}:call_unknown_target", "9.0", "dropped_by_xla"),
        (f"{__name__}:add_one", "7.5", "compute capability 8.0, got 7.5"),
        ("missing_triton:launch", "9.0", "cuda extra"),
    ],
)
def test_self_test_logs_why_it_takes_the_reference(
    monkeypatch, caplog, launcher, capability, reason
):
    device = SimpleNamespace(**vars(CUDA_DEVICE) | {"compute_capability": capability})
    monkeypatch.setattr(selection, "find_cuda_device", lambda: device)
    monkeypatch.setattr("jax.device_put", lambda arrays, device: arrays)
    monkeypatch.setattr("jetjax._compile.jax_compat._is_lowering_for_cuda", lambda context: True)
    monkeypatch.setattr(selection, "logger", logging.getLogger("self_test"))
    monkeypatch.setattr(executables, "failed_kernels", set())
    kernel = selection.CudaKernel("adding", launcher, add_one, lambda length: (np.zeros(3, "f"),))
    assert jax.jit(lambda x: kernel(x))(np.ones(3, "f")).tolist() == [2, 2, 2]
    assert len(caplog.messages) == (reason is not None)
    assert reason is None or reason in caplog.text
    assert executables.failed_kernels == ({"adding"} if reason else set())
