"""Every ONNX translation rule against JAX, on the edge values of each dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jetjax.exporters.onnx_ops.elementwise import ELEMENTWISE_RULES
from jetjax.exporters.onnx_ops.rewrites import REWRITES
from jetjax.exporters.onnx_ops.rules import RULES
from jetjax.exporters.onnx_ops.translation import convert_to_onnx

FLOATS = ["float32", "float16", "bfloat16"]
INTEGERS = ["int8", "int16", "int32", "uint8", "uint16", "uint32"]
NUMBERS = FLOATS + INTEGERS
DTYPES = [*NUMBERS, "bool"]
SIZE = 24  # edge values per dtype
INDICES = np.int32([0, 3, 3, SIZE - 1, -1, SIZE, -SIZE - 1])


def apply_to_first(*names):
    return {name: lambda x, _, name=name: getattr(lax, name)(x) for name in names}


def apply_to_both(*names):
    return {name: getattr(lax, name) for name in names}


# Functions of two square matrices that contain every pair of edge values. Each key is the
# primitive that the function must use, optionally followed by a variant.
ANY_DTYPE_FUNCTIONS = {
    **apply_to_both("eq", "ne", "lt", "le", "gt", "ge", "max", "min"),
    "select_n": lambda x, y: jnp.where(np.tri(SIZE, dtype=bool), x, y),
    "select_n three": lambda x, y: lax.select_n(np.indices(x.shape, "i")[0] % 3, x, y, x[::-1]),
    "stop_gradient": lambda x, _: lax.stop_gradient(x),
    "optimization_barrier": lambda x, _: lax.optimization_barrier(x),
    "copy": lambda x, _: jnp.copy(x),
    "broadcast_in_dim": lambda x, _: lax.broadcast_in_dim(x[:, 0], (SIZE, 2, 3), [0]),
    "reshape": lambda x, _: lax.reshape(x, (SIZE, 2, SIZE // 2), dimensions=(1, 0)),
    "squeeze": lambda x, _: lax.squeeze(x[:, :1], [1]),
    "transpose": lambda x, _: x.T,
    "concatenate": lambda x, y: lax.concatenate([x, y], 1),
    "slice": lambda _, y: lax.slice(y, (0, 1), (SIZE, 20), (1, 3)),
    "dynamic_slice": lambda _, y: lax.dynamic_slice(y, jnp.int32([0, SIZE - 1]), (SIZE, 3)),
    "dynamic_update_slice": lambda x, y: lax.dynamic_update_slice(x, y[:2, :5], (SIZE, 3)),
    "rev": lambda x, _: lax.rev(x, [0, 1]),
    "pad": lambda x, y: lax.pad(y, x[3, 0], [(0, 0, 0), (2, -3, 0)]),
    "split": lambda _, y: jnp.split(y, [5], axis=1)[1],
    "stack": lambda x, y: jnp.stack([x, y], axis=1),
    "unstack": lambda x, _: jnp.unstack(x, axis=1)[2],
    "gather fill": lambda _, y: y.at[:, INDICES].get(mode="fill"),
    "gather clip": lambda _, y: y.at[:, INDICES].get(mode="clip"),
    "gather batched": lambda _, y: jnp.take_along_axis(y, np.indices(y.shape, "i")[0], axis=1),
    "scatter": lambda x, y: x.at[:, INDICES[[0, 1, 4, 5]]].set(y[:, :4]),
    "sort": lambda _, y: jnp.argsort(y, axis=1),
    "sort two keys": lambda x, y: lax.sort([jnp.repeat(y[:, ::2], 2, 1), y[:, ::-1]], num_keys=2)[
        1
    ],
    "cond": lambda x, y: lax.switch(jnp.int32(1), [lambda: x, lambda: y, lambda: x.T]),
    "while": lambda x, _: lax.while_loop(lambda c: c[0] < 3, transpose_and_count, (0, x))[1],
    "scan": lambda x, y: lax.scan(lambda carry, row: (row, carry), y[0], x, reverse=True)[1],
    **{
        f"convert_element_type {dtype}": lambda x, _, dtype=dtype: x.astype(dtype)
        for dtype in DTYPES
    },
}
NUMBER_FUNCTIONS = {
    **apply_to_first("neg", "sign", "square"),
    **apply_to_both("add", "sub", "mul", "div", "rem"),
    "integer_pow": lambda x, _: lax.integer_pow(x, 3),
    "clamp": lambda x, y: lax.clamp(y, x, x[5, 0]),
    "iota": lambda x, _: lax.broadcasted_iota(x.dtype, x.shape, 1),
}
FLOAT_FUNCTIONS = {
    **apply_to_first("abs", "ceil", "floor", "is_finite", "sqrt", "rsqrt", "logistic"),
    **apply_to_first("exp", "expm1", "log", "log1p", "erf", "erfc"),
    **apply_to_first("sin", "cos", "tan", "asin", "acos", "atan"),
    **apply_to_first("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    "pow": lax.pow,
    "integer_pow negative": lambda x, _: lax.integer_pow(x, -2),
    "round away": lambda x, _: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round even": lambda x, _: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
}
BITWISE_FUNCTIONS = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lambda x, _: lax.bitwise_not(x),
}
# Each row of `stack_pairs(x, y)` has one pair of edge values.
ORDER_FUNCTIONS = {
    "reduce_max": lambda x, y: lax.reduce_max(stack_pairs(x, y), [2]),
    "reduce_min": lambda x, y: lax.reduce_min(stack_pairs(x, y), [2]),
    "argmax": lambda x, y: lax.argmax(stack_pairs(x, y), 2, jnp.int32),
    "argmin": lambda x, y: lax.argmin(stack_pairs(x, y), 2, jnp.int32),
    "top_k": lambda _, y: lax.top_k(y, 5)[1],
    "scatter-max": lambda x, y: x.at[:, INDICES].max(y[:, : len(INDICES)]),
    "scatter-min": lambda x, y: x.at[:, INDICES].min(y[:, : len(INDICES)]),
}
ACCUMULATING_FUNCTIONS = {
    "reduce_sum": lambda x, y: lax.reduce_sum(stack_pairs(x, y), [2]),
    "reduce_prod": lambda x, y: lax.reduce_prod(stack_pairs(x, y), [2]),
    "cumsum": lambda x, y: lax.cumsum(stack_pairs(x, y), 2, reverse=True),
    "scatter-add": lambda x, y: x.at[:, INDICES].add(y[:, : len(INDICES)]),
    "scatter-mul": lambda x, y: x.at[:, INDICES].multiply(y[:, : len(INDICES)]),
    "dot_general matmul": lambda x, y: x[:, :1] @ y[:1],
    "dot_general batched": lambda x, y: jnp.einsum("ijk,ijk->ij", x[..., None], y[..., None]),
}
EMPTY_FUNCTIONS = {
    "reduce_max empty": lambda x, _: lax.reduce_max(x[:, :0], [1]),
    "reduce_min empty": lambda x, _: lax.reduce_min(x[:, :0], [1]),
}
BOOLEAN_FUNCTIONS = {
    "reduce_or": lambda x, y: stack_pairs(x, y).any(axis=2),
    "reduce_and": lambda x, y: stack_pairs(x, y).all(axis=2),
    "dot_general": lambda x, y: x @ y,
}
IMAGE_FUNCTIONS = {
    "conv_general_dilated": lambda images, kernel: lax.conv_general_dilated(
        images, kernel[:2, :3, :2], (2, 1), [(1, 0), (2, 1)], None, (1, 2), NHWC, 2
    ),
    "reduce_window_max": lambda images, _: apply_max_pool(images, (1, 2, 3, 1), (1, 2, 1, 1)),
    "add_any": lambda images, _: jax.grad(lambda x: (x * jnp.sin(x)).sum())(images),
}
NHWC = ("NHWC", "HWIO", "NHWC")
FUNCTIONS_BY_DTYPES = [
    (DTYPES, ANY_DTYPE_FUNCTIONS),
    (DTYPES, ORDER_FUNCTIONS),
    ([*FLOATS, "int32", "bool"], EMPTY_FUNCTIONS),
    (NUMBERS, NUMBER_FUNCTIONS),
    # XLA's scatter rounds bfloat16 after each update, and the ONNX model only once.
    ([x for x in NUMBERS if x != "bfloat16"], ACCUMULATING_FUNCTIONS),
    (FLOATS, FLOAT_FUNCTIONS),
    ([*INTEGERS, "bool"], BITWISE_FUNCTIONS),
    (["bool"], BOOLEAN_FUNCTIONS),
]


def stack_pairs(first, second):
    return jnp.stack([first, second], axis=2)


def transpose_and_count(carry):
    count, matrix = carry
    return count + 1, matrix.T


def apply_max_pool(images, window, strides):
    return lax.reduce_window(images, -np.inf, lax.max, window, strides, "SAME")


def make_edge_values(dtype):
    """Return `SIZE` values in a wide dtype, because onnxruntime takes no bfloat16 from NumPy."""
    if dtype in FLOATS:
        magnitudes = [1e-10, 1e-3, 0.49999997, 0.5, 1, 1.5, 2.5, 7, 30, 3e9, np.inf]
        return np.float32([0, *magnitudes, *np.negative(magnitudes), np.nan])
    if dtype == "bool":
        return np.arange(SIZE) % 3 == 0
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, 100, -1, -2, -7, limits.min, limits.min + 1, limits.max - 1, limits.max]
    return np.resize(values, SIZE).astype(dtype)


def run_onnx(function, *arrays):
    names = [f"input_{index}" for index in range(len(arrays))]
    inputs = dict(zip(names, arrays, strict=True))
    model = convert_to_onnx(function, jax.eval_shape(lambda: inputs))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = (x.name for x in session.get_outputs())
    return dict(zip(outputs, session.run(None, inputs), strict=True))


def assert_matches_jax(functions, dtype, *arrays):
    """Compare all `functions` in one model and one XLA executable."""

    def apply_functions(*arrays):
        arguments = [x.astype(dtype) for x in arrays]
        outputs = {name: function(*arguments) for name, function in functions.items()}
        return {name: x.astype("f") if x.dtype in FLOATS else x for name, x in outputs.items()}

    actual = run_onnx(apply_functions, *arrays)
    # By default XLA may skip the rounding of narrow floats.
    options = {"xla_allow_excess_precision": False}
    failures = []
    for name, expected in jax.jit(apply_functions, compiler_options=options)(*arrays).items():
        try:
            if expected.dtype == np.float32:
                limits = jnp.finfo(dtype if dtype in FLOATS else "float32")
                rtol = max(1e-5, float(limits.eps))
                assert_allclose(actual[name], expected, rtol, 1e-37, err_msg=name, strict=True)
            else:
                assert_array_equal(actual[name], expected, err_msg=name, strict=True)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", DTYPES)
def test_primitives_match_jax_on_edge_values(dtype):
    functions = {}
    for dtypes, group in FUNCTIONS_BY_DTYPES:
        if dtype in dtypes:
            functions |= group
    values = make_edge_values(dtype)
    assert_matches_jax(functions, dtype, *np.meshgrid(values, values, indexing="ij"))


def test_convolution_and_pooling_match_jax():
    images, kernel = np.random.default_rng(0).integers(-9, 9, (2, 3, 7, 8, 4)).astype(np.float32)
    assert_matches_jax(IMAGE_FUNCTIONS, "float32", images, kernel)


def test_every_rule_is_covered():
    groups = [IMAGE_FUNCTIONS, *(group for _, group in FUNCTIONS_BY_DTYPES)]
    covered = {name.split()[0] for group in groups for name in group}
    # The first two are reached through gather and scatter, and the others by exporting taggers.
    covered |= {"take_rows", "put_rows", "dim_as_value", "platform_index"}
    assert {*ELEMENTWISE_RULES, *RULES, *REWRITES} <= covered


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lax.lgamma, "primitive lgamma"),
        (lambda x: abs(x.astype(jnp.complex64)), "dtype complex64"),
        (lambda x: lax.reduce_or(x.astype(jnp.int32), [1]), "reduce_or of int32"),
        (lambda x: lax.reduce_max(x[:, :0].astype(jnp.int8), [1]), "empty int8"),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 1)] * 4), "interior padding"),
        (lambda x: x.at[np.arange(2)].apply(jnp.sin), "custom function"),
        (lambda x: apply_max_pool(x, (1, 2, 2, 1), (1, 1, 1, 2)), "first or last axis"),
        (lambda x: lax.conv_transpose(x, x, (2, 2), "SAME"), "lhs_dilation"),
        (jax.vmap(lambda x: lax.while_loop(lambda c: c.sum() < 9, jnp.exp, x)), "under vmap"),
    ],
)
def test_unsupported_operations_are_named(function, message):
    with pytest.raises(NotImplementedError, match=message):
        run_onnx(lambda x: {"output": function(x)}, np.ones((2, 2, 2, 2), np.float32))
