import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jetjax.errors import InputError
from jetjax.expressions import FUNCTIONS, MAX_DEPTH, MAX_LENGTH, parse_expression, quote_name

A, B = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 5)).astype(np.float32)
CODES = np.arange(15, dtype=np.int8).reshape(3, 5)
X = np.arange(60.0).reshape(3, 5, 4)
JET_PT = np.array([1.0, 2.0, 3.0])
COLUMNS = {"a": A, "b": B, "n": CODES, "X": X, "jets.pt": JET_PT, "p/x é": B, "η": A}
EXPECTED = {
    "-a + 2 * b / 3 - a**2": -A + 2 * B / 3 - A**2,
    " np.log(a/b)\n + np.hypot(a, b)": np.log(A / B) + np.hypot(A, B),
    "ak.ones_like(a)": np.ones_like(A),
    "(a > 0.5) & ~(b <= 0.3) | (n == 3)": (A > 0.5) & (B > 0.3) | (CODES == 3),
    "a > 0.5 and not b > 0.5 and n != 1 or n == 0": (A > 0.5) & (B <= 0.5) & (CODES != 1)
    | (CODES == 0),
    "0.2 < a <= 0.7": (A > 0.2) & (A <= 0.7),
    "a if n % 2 else np.where(b > a, b, -1)": np.where(CODES % 2, A, np.where(B > A, B, -1)),
    "n * 100 - (n > 3) - (n > 4)": CODES.astype(int) * 100 - (CODES > 3) - (CODES > 4),
    "(n >> 1 & 2**1) + n // 4": (CODES >> 1 & 2) + CODES // 4,
    "log(n + 1) * (n + 1)**-1": np.log(CODES + 1.0) / (CODES + 1.0),
    "X[2] * jets.pt + X[..., -1]": X[..., 2] * JET_PT[:, None] + X[..., 3],
    "X[:, 1, :]": X[:, 1],
    "X[1:3]": X[..., 1:3],
    "`p/x é` * η * pi": B * A * np.pi,
    "delta_phi(a + 3, -3)": A + 6 - 2 * np.pi,
    "nan_to_num(1 / n)": np.where(CODES, 1 / np.maximum(CODES, 1), 0),
    "a / ak.sum(a, axis=1) * num(a)": 5 * A / A.sum(axis=1, keepdims=True),
}


@pytest.mark.parametrize("text", EXPECTED)
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "jax"])
def test_expression_matches_numpy(text, transform):
    expression = parse_expression(text)
    actual = transform(lambda x: expression.evaluate(x, lambda y: y.sum(axis=1)))(COLUMNS)
    np.testing.assert_allclose(actual, EXPECTED[text], rtol=1e-5, atol=1e-6)
    assert actual.dtype.kind == EXPECTED[text].dtype.kind


def test_functions_match_numpy_and_have_finite_gradients_at_singular_points():
    names = sorted(FUNCTIONS.keys() - {"sum", "num", "delta_phi", "nan_to_num"})
    texts = [f"{name}({', '.join('aba'[: FUNCTIONS[name]])})" for name in names]
    expressions = [parse_expression(x) for x in (*texts, "log(a) * b", "a / b", "a**0.5")]
    a, b = np.float32([[0, 1, -1, 0.3, -2], [0, 0, 0.5, 0.6, -1]])

    def evaluate_all(a, b):
        return jnp.stack([x.evaluate({"a": a, "b": b}) for x in expressions]).astype(float)

    with np.errstate(all="ignore"):
        expected = [getattr(np, name)(*(a, b, a)[: FUNCTIONS[name]]) for name in names]
    np.testing.assert_allclose(jax.jit(evaluate_all)(a, b)[:-3], expected, rtol=1e-5, atol=1e-6)
    gradients = jax.jit(jax.grad(lambda *x: evaluate_all(*x).sum(), (0, 1)))(a, b)
    assert np.isfinite(gradients).all()


def test_gradient_matches_analytic_derivative():
    expression = parse_expression("where(a > 0, log(a) * sqrt(a), a**3)")
    gradient = jax.jit(jax.grad(lambda a: expression.evaluate({"a": a}).sum()))
    np.testing.assert_allclose(
        gradient(np.float32([4, 0, -2])), [0.5 + np.log(4) / 4, 0, 12], rtol=1e-6
    )


def test_names_are_distinct_and_exclude_functions_and_constants():
    expression = parse_expression("np.log(X[0]) + X[1] * np.pi - flow.pt * `a b`.c")
    assert expression.names == ("X", "flow.pt", "a b.c")
    assert hash(expression) == hash(parse_expression(expression.text))


@pytest.mark.parametrize("name", ["pt", "jets.pt", "fP/fX", "class", "pi", "12", "a b", "X[0]"])
def test_quoted_name_reads_that_column(name):
    assert parse_expression(quote_name(name)).evaluate({name: A}) is A


@pytest.mark.parametrize(
    ("text", "position", "cause"),
    [
        ("a + * b", 5, "invalid syntax"),
        ("a # b", 3, "invalid syntax"),
        ("", 1, "invalid syntax"),
        ("η + np.load(a)", 5, "unknown function 'load'"),
        ("__import__('os')", 1, "unknown function"),
        ("log(a).real", 1, "expected a name"),
        ("a + [x for x in b]", 5, "not supported"),
        ("a + 'b'", 5, "not supported"),
        ("a^2", 1, "x**2"),
        ("log(a, b)", 1, "takes 1 argument"),
        ("log(a, out=b)", 12, "keyword"),
        ("a + 9**9**9**9", 8, "is inf"),
        ("a * 1e999", 5, "too large"),
        ("a > 1 & b < 2", 1, "parentheses"),
        ("X[n]", 3, "must be an integer"),
        ("X[0, 1]", 3, "first axis"),
        ("a + X[4]", 5, "shape (3, 5, 4)"),
        ("a + pt", 5, "unknown name 'pt'"),
        ("1 + (a & b)", 6, "booleans or integers"),
        ("a + X[:, 0, :]", 1, "broadcast"),
        ("sum(a)", 1, "not available"),
        ("-" * 200 + "a", MAX_DEPTH + 1, "depth"),
    ],
)
def test_error_gives_position_and_cause(text, position, cause):
    with pytest.raises(InputError, match=f"character {position}: .*{re.escape(cause)}"):
        parse_expression(text).evaluate(COLUMNS)


@pytest.mark.parametrize(
    "text", ["a" * (MAX_LENGTH + 1), "a+" * 1999 + "a", "~" * 3999 + "a", "a or " * 700 + "a"]
)
def test_oversized_expression_is_rejected(text):
    with pytest.raises(InputError, match="limit"):
        parse_expression(text)
