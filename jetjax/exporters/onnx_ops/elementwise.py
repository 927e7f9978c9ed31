"""Rules for elementwise primitives. They have the signature of those in `rules`.

They pass operands by name, so that a pending broadcast is left to ONNX's implicit broadcasting.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jetjax.exporters.onnx_ops.graph import Graph, Value

COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
# The primitives whose ONNX operator has the same name, capitalized.
_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log max min neg pow "
    "sign sin sinh sqrt sub tan tanh"
)


def _translate_directly(op_type: str, graph: Graph, out: Any, *operands: Value, **_: Any) -> str:
    return graph(op_type, *(x.name for x in operands))


def _translate_bitwise(op_type: str, graph: Graph, out: Any, *operands: Value) -> str:
    if out.dtype != bool:
        op_type = f"Bitwise{op_type}"
    return _translate_directly(op_type, graph, out, *operands)


def _translate_mul(graph: Graph, out: Any, *operands: Value, **_: Any) -> str:
    """Multiply in the result's dtype, which `out_dtype` may make wider than the operands'."""
    return graph("Mul", *(_translate_convert(graph, out, x) for x in operands))


def _translate_round(graph: Graph, out: Any, operand: Value, rounding_method: Any) -> str:
    nearest_even = graph("Round", operand.name)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even
    half = np.array(0.5, out.dtype)
    is_tie = graph("Equal", graph("Abs", graph("Sub", operand.name, nearest_even)), half)
    away_from_zero = graph("Add", operand.name, graph("Mul", graph("Sign", operand.name), half))
    return graph("Where", is_tie, away_from_zero, nearest_even)


def _translate_div(graph: Graph, out: Any, dividend: Value, divisor: Value) -> str:
    if out.dtype.kind == "f":
        return graph("Div", dividend.name, divisor.name)
    is_zero, safe_divisor = _make_safe_divisor(graph, dividend, divisor)
    quotient = graph("Div", dividend.name, safe_divisor)
    return graph("Where", is_zero, np.array(-1, out.dtype), quotient)


def _translate_rem(graph: Graph, out: Any, dividend: Value, divisor: Value) -> str:
    if out.dtype.kind == "f":
        return graph("Mod", dividend.name, divisor.name, fmod=1)
    is_zero, safe_divisor = _make_safe_divisor(graph, dividend, divisor)
    remainder = graph("Mod", dividend.name, safe_divisor, fmod=1)
    return graph("Where", is_zero, dividend.name, remainder)


def _make_safe_divisor(graph: Graph, dividend: Value, divisor: Value) -> tuple[str, str]:
    """Return where an integer divisor is 0, and the divisor with 1 where the division would trap.

    XLA defines x / 0 = -1, x % 0 = x and MIN / -1 = MIN, whereas onnxruntime fails on them.
    """
    dtype = divisor.dtype
    is_zero = graph("Equal", divisor.name, np.array(0, dtype))
    is_minimum = graph("Equal", dividend.name, np.array(np.iinfo(dtype).min, dtype))
    overflows = graph("And", is_minimum, graph("Equal", divisor.name, np.array(-1, dtype)))
    traps = graph("Or", is_zero, overflows)
    return is_zero, graph("Where", traps, np.array(1, dtype), divisor.name)


def _translate_select(graph: Graph, out: Any, selector: Value, *cases: Value) -> str:
    selected = cases[0].name if len(cases) > 1 else graph.get_tensor(cases[0])
    for index, case in enumerate(cases[1:], start=1):
        condition = selector.name
        if selector.dtype != bool:
            condition = graph("GreaterOrEqual", condition, np.array(index, selector.dtype))
        if out.dtype == bool:  # onnxruntime's Where has no boolean kernel
            otherwise = graph("And", graph("Not", condition), selected)
            selected = graph("Or", graph("And", condition, case.name), otherwise)
        else:
            selected = graph("Where", condition, case.name, selected)
    return selected


def _translate_convert(graph: Graph, out: Any, operand: Value, **_: Any) -> str:
    if operand.dtype == out.dtype:
        return operand.name
    if jnp.issubdtype(operand.dtype, jnp.floating) and jnp.issubdtype(out.dtype, jnp.integer):
        return _cast_with_saturation(graph, operand, out.dtype)
    return graph.cast_tensor(operand.name, out.dtype)


def _cast_with_saturation(graph: Graph, operand: Value, dtype: np.dtype) -> str:
    """Convert floats to integers as XLA does: NaN gives 0, and other values saturate."""
    limits = np.iinfo(dtype)
    if limits.bits > 32:
        raise NotImplementedError(f"conversion from {operand.dtype} to {dtype}")
    values = graph("Where", graph("IsNaN", operand.name), np.array(0, operand.dtype), operand.name)
    values = graph.cast_tensor(values, np.float64)  # exact for both limits
    values = graph("Clip", values, np.float64(limits.min), np.float64(limits.max))
    return graph.cast_tensor(values, dtype)


ELEMENTWISE_RULES: dict[str, Callable[..., str]] = {
    **{name: partial(_translate_directly, name.title()) for name in _SAME_NAME.split()},
    **{name: partial(_translate_directly, op_type) for name, op_type in COMPARISONS.items()},
    **{name: partial(_translate_bitwise, name.title()) for name in ("and", "or", "xor", "not")},
    "add_any": partial(_translate_directly, "Add"),
    "mul": _translate_mul,
    "round": _translate_round,
    "div": _translate_div,
    "rem": _translate_rem,
    "select_n": _translate_select,
    "convert_element_type": _translate_convert,
}
