"""The private JAX and XLA names: each works today, and jetjax works without it."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jetjax
from jetjax._compile import jax_compat

PRIVATE_NAME = re.compile(
    r"jax\._src|jaxlib\.(?!__version__)|jax\.interpreters"
    r"|jax\.experimental(?! import multihost_utils)"
    r"|xla_[a-z]+_|__gpu\$|\"branches_platforms|module_context"
)


def test_private_names_are_in_one_file():
    paths = Path(jetjax.__file__).parent.rglob("*.py")
    assert [x.name for x in paths if PRIVATE_NAME.search(x.read_text())] == ["jax_compat.py"]


def test_executable_survives_serialization():
    assert jax_compat.can_serialize_executables()
    with jax_compat.enable_compilation_cache(False):
        compiled = jax.jit(lambda x: 3 * x).lower(np.float32(0)).compile()
    device = jax.devices()[0]
    loaded = jax_compat.deserialize_and_load(
        *jax_compat.serialize(compiled), device.client, [device]
    )
    assert loaded(np.float32(2)) == 6


def test_trace_state_differs_within_a_trace():
    states = [jax_compat.get_trace_state()]
    jax.eval_shape(lambda: states.append(jax_compat.get_trace_state()))
    assert states[0] == jax_compat.get_trace_state() != states[1]


def test_subjaxprs_and_platforms_of_a_platform_branch():
    jaxpr = jax.make_jaxpr(lambda x: lax.platform_dependent(x, cpu=lax.sin, default=lax.cos))(1.0)
    branch = jaxpr.eqns[-1]
    assert [x.eqns[0].primitive.name for x in jax_compat.iterate_subjaxprs(branch)] == [
        "sin",
        "cos",
    ]
    assert jax_compat.get_branch_platforms(branch) == (("cpu",), None)


def test_known_compiler_options_pass_and_an_unknown_one_is_removed():
    options = jax_compat.UNOPTIMIZED_OPTIONS | jax_compat.WIDE_VECTOR_OPTIONS
    assert jax_compat.filter_compiler_options(options | {"xla_dropped_option": 1}) == options


def test_marked_call_compiles_to_a_single_cpu_kernel():
    def square_repeatedly(values, count):
        loop = jax.jit(lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.sin(x) * x[::-1], x))
        return jax_compat.mark_as_single_kernel(loop(values, count))

    arguments = jax.device_put((np.ones(10_000, "f"), 3), jax.devices("cpu")[0])
    text = jax.jit(square_repeatedly).lower(*arguments).compile().as_text()
    assert re.search(r' call\(.*xla_cpu_small_call="true"', text)


def test_ptx_launch_lowers_to_a_custom_call_that_xla_parses():
    def launch(values):
        dimensions = {"block_count": 7, "thread_count": 32, "shared_bytes": 0}
        return jax_compat.call_ptx_kernel('a"\n', "name", [values], [values], **dimensions)

    text = jax.jit(launch).trace(np.ones(3, "f")).lower(lowering_platforms=("cuda",)).as_text()
    assert "__gpu$xla.gpu.ptx" in text
    assert r"kernel_data = \22a\\22\\0A\22, grid_x = 7" in text


@pytest.mark.parametrize(("platform", "expected"), [("cuda", "sine"), ("cpu", "cosine")])
def test_selection_follows_the_lowering_platform(platform, expected):
    traced = jax.jit(lambda x: jax_compat.select_at_lowering(lax.sin, lax.cos, x)).trace(1.0)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert re.findall(r"stablehlo\.(\w*sine)", text) == [expected]


def test_features_work_when_every_private_name_is_missing():
    program = """
import pkgutil
resolve_name = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve_name(name.replace("jax.", "jax.dropped."))
import jetjax
from jetjax._kernels.cuda import selection
from jetjax._compile import jax_compat
assert not jax_compat.can_serialize_executables() and not jax_compat.can_compile_single_kernel()
selection.find_cuda_device = lambda: "a GPU"
jets = jetjax.Jets.from_ptetaphim([[10.0, 100.0, 50.0]], [[0.1, 0.0, 0.6]], 0.0)
assert jetjax.compute(jetjax.features.cluster, jets).rank.tolist() == [[2, 0, 1]]
import jax
assert jax.jit(jetjax.features.cluster)(jets).rank.tolist() == [[2, 0, 1]]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
