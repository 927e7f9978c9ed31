"""Interpreting a jaxpr, including its loops and branches, to build an ONNX graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Literal

from jetjax._compile.jax_compat import get_branch_platforms
from jetjax.exporters.onnx_ops.elementwise import COMPARISONS, ELEMENTWISE_RULES
from jetjax.exporters.onnx_ops.graph import Graph, Value
from jetjax.exporters.onnx_ops.opsets import make_model
from jetjax.exporters.onnx_ops.rewrites import REWRITES
from jetjax.exporters.onnx_ops.rules import RULES, cast_value, reverse_axes

# The dtype in which each supported dtype is computed. onnxruntime has few kernels for the narrow
# ones. Casting a result back wraps or rounds it, as computing in the narrow dtype would.
_COMPUTE_DTYPES = {
    np.dtype(dtype): np.dtype(compute_dtype)
    for compute_dtype, dtypes in {
        "bool": ["bool"],
        "int32": ["int8", "int16", "int32", "uint8", "uint16"],
        "int64": ["uint32", "int64"],
        "float32": ["bfloat16", "float16", "float32"],
        "float64": ["float64"],
    }.items()
    for dtype in dtypes
}
# The primitives whose ONNX operators take only numbers, so that booleans are computed as int32.
_NUMERIC_PRIMITIVES = {
    *("lt", "le", "gt", "ge", "max", "min", "argmax", "argmin", "sort", "top_k", "dot_general"),
    *("reduce_max", "reduce_min", "reduce_or", "reduce_and", "put_rows"),
}
# The primitives that only call a jaxpr, and the parameter that holds it.
_CALL_PARAMETERS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vmap_call": "call",
}

Values = Sequence[Value]


def convert_to_onnx(
    function: Callable[..., Mapping[str, Any]], inputs: Mapping[str, jax.ShapeDtypeStruct]
) -> onnx.ModelProto:
    """Convert `function(*inputs)`, which returns its outputs by name, to an ONNX model.

    Inputs and outputs have one row per jet. JAX assumes that symbolic dimensions are at least 1,
    so the model pads an empty input and truncates the outputs.

    Raises:
        NotImplementedError: if a primitive, a parameter or a dtype is unsupported.
    """
    graph = Graph()
    arguments = [Value(name, x.shape, x.dtype) for name, x in inputs.items()]
    padded_arguments = [_pad_empty_axes(graph, x) for x in arguments]
    graph.symbols = _read_symbols(graph, padded_arguments)
    output_names: list[str] = []

    def list_outputs(*arrays: Any) -> list[Any]:
        outputs = function(*arrays)
        output_names.extend(outputs)
        return list(outputs.values())

    input_lengths = _read_symbols(graph, arguments)
    results = _translate_function(graph, list_outputs, padded_arguments)
    results = [_truncate_axes(graph, x, input_lengths) for x in results]
    proto = graph.build_proto(arguments, results)
    output_nodes = proto.node[-len(output_names) :]
    for name, output, node in zip(output_names, proto.output, output_nodes, strict=True):
        output.name = name
        node.output[0] = name
    return make_model(proto, {x.name: x for x in graph.constants.values()})


def _read_symbols(graph: Graph, values: Values) -> dict[str, str]:
    """Return a tensor for each symbolic dimension, from the first of `values` that has it."""
    return {
        str(length): graph("Shape", value, start=axis, end=axis + 1)
        for value in reversed(values)
        for axis, length in enumerate(value.shape)
        if is_symbolic_dim(length)
    }


def _truncate_axes(graph: Graph, value: Value, lengths: Mapping[str, str]) -> Value:
    """Truncate each axis whose size is one of the symbols in `lengths` to that length."""
    name = graph.get_tensor(value)
    for axis, size in enumerate(value.shape):
        if str(size) in lengths:
            start, axes = graph.make_int_vector([0]), graph.make_int_vector([axis])
            name = graph("Slice", name, start, lengths[str(size)], axes)
    return Value(name, value.shape, value.dtype)


def _pad_empty_axes(graph: Graph, value: Value) -> Value:
    is_empty = graph.cast_tensor(graph("Equal", graph("Shape", value), np.int64(0)), np.int64)
    padding = graph("Concat", graph.make_int_vector([0] * len(value.shape)), is_empty, axis=0)
    widened = cast_value(graph, value, _get_compute_dtype(value.dtype))
    return cast_value(graph, widened._replace(name=graph("Pad", widened, padding)), value.dtype)


def _get_compute_dtype(dtype: Any, is_numeric: bool = False) -> np.dtype:
    if dtype not in _COMPUTE_DTYPES:
        raise NotImplementedError(f"the dtype {dtype}")
    return np.dtype(np.int32) if is_numeric and dtype == np.bool else _COMPUTE_DTYPES[dtype]


def _translate_function(
    graph: Graph, function: Callable[..., Any], operands: Values
) -> list[Value]:
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    return _translate_jaxpr(graph, jax.make_jaxpr(function)(*shapes), operands)


def _translate_jaxpr(graph: Graph, closed_jaxpr: Any, operands: Values) -> list[Value]:
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    values = dict(zip(jaxpr.invars, operands, strict=True))

    def make_constant(array: Any, aval: Any) -> Value:
        return Value(graph.get_tensor(np.asarray(array, aval.dtype)), aval.shape, aval.dtype)

    def read_value(atom: Any) -> Value:
        return make_constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for variable, array in zip(jaxpr.constvars, getattr(closed_jaxpr, "consts", ()), strict=True):
        values[variable] = make_constant(array, variable.aval)
    for equation in jaxpr.eqns:
        results = _translate_equation(graph, equation, list(map(read_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _translate_equation(graph: Graph, equation: JaxprEqn, operands: Values) -> list[Value]:
    name = equation.primitive.name
    params = equation.params
    avals: list[Any] = [x.aval for x in equation.outvars]
    if name in _CALL_PARAMETERS:
        return _translate_jaxpr(graph, params[_CALL_PARAMETERS[name]], operands)
    if platforms := get_branch_platforms(equation):
        return _translate_jaxpr(graph, params["branches"][platforms.index(None)], operands[1:])
    if name in _CONTROL_FLOW_RULES:
        return _wrap_results(_CONTROL_FLOW_RULES[name](graph, avals, operands, **params), avals)
    if name in REWRITES:
        results = _apply_rewrite(graph, name, operands, params)
    elif name in RULES or name in ELEMENTWISE_RULES:
        results = _apply_rule(graph, name, operands, avals, params)
    else:
        raise NotImplementedError(f"the JAX primitive {name}")
    return [_narrow_result(graph, x, aval.dtype) for x, aval in zip(results, avals, strict=True)]


def _apply_rewrite(graph: Graph, name: str, operands: Values, params: dict) -> list[Value]:
    # Narrow floats are widened for the whole decomposition, so that they are rounded only once.
    operands = [
        cast_value(graph, x, _get_compute_dtype(x.dtype))
        if jnp.issubdtype(x.dtype, jnp.floating)
        else x
        for x in operands
    ]
    return _translate_function(graph, partial(REWRITES[name], **params), operands)


def _apply_rule(
    graph: Graph, name: str, operands: Values, avals: list, params: dict
) -> list[Value]:
    """Apply the rule for `name` in the compute dtypes of its operands and results."""
    if name.startswith("reduce_"):
        _check_reduction(name, operands[0])
    is_numeric = name in _NUMERIC_PRIMITIVES
    operands = [cast_value(graph, x, _get_compute_dtype(x.dtype, is_numeric)) for x in operands]
    dtypes = [_get_compute_dtype(x.dtype, is_numeric and name not in COMPARISONS) for x in avals]
    if name == "convert_element_type":  # it saturates at the limits of the requested dtype
        dtypes = [avals[0].dtype]
    outputs = [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(avals, dtypes, strict=True)]
    out = outputs[0]
    if name in RULES:
        return _wrap_results(RULES[name](graph, out, *operands, **params), outputs)
    has_full_shape = any(x.shape == out.shape and not x.needs_broadcast for x in operands)
    result = ELEMENTWISE_RULES[name](graph, out, *operands, **params)
    return [Value(result, out.shape, out.dtype, needs_broadcast=not has_full_shape)]


def _check_reduction(name: str, operand: Value) -> None:
    """Reject the reductions for which the rule or the compute dtype would change the result."""
    dtype = operand.dtype
    if name in ("reduce_or", "reduce_and") and dtype != np.bool:
        raise NotImplementedError(f"{name} of {dtype}")
    is_widened_integer = dtype.kind in "iu" and _get_compute_dtype(dtype) != dtype
    if name in ("reduce_max", "reduce_min") and is_widened_integer and 0 in operand.shape:
        raise NotImplementedError(f"{name} of an empty {dtype} array")


def _narrow_result(graph: Graph, result: Value, dtype: np.dtype) -> Value:
    if dtype == np.bool and result.dtype != np.bool:  # a cast would make the empty maximum true
        return result._replace(name=graph("Greater", result.name, np.int32(0)), dtype=dtype)
    return cast_value(graph, result, dtype)


def _wrap_results(results: Any, avals: Sequence[Any]) -> list[Value]:
    """Turn a rule's result, or list of results, from tensor names into `Value`s."""
    if not isinstance(results, list):
        results = [results]
    return [
        x if isinstance(x, Value) else Value(x, aval.shape, aval.dtype)
        for x, aval in zip(results, avals, strict=True)
    ]


def _translate_cond(
    graph: Graph, avals: list, operands: Values, branches: Sequence, **_: Any
) -> list[Value]:
    selector, *arguments = operands

    def translate_branches(start: int) -> list[Value]:
        if start == len(branches) - 1:
            return _translate_jaxpr(graph, branches[start], arguments)
        is_selected = graph("Equal", selector, np.array(start, selector.dtype))
        with graph.enter_subgraph():
            then_branch = graph.build_proto([], _translate_jaxpr(graph, branches[start], arguments))
        with graph.enter_subgraph():
            else_branch = graph.build_proto([], translate_branches(start + 1))
        names = graph.add_node(
            len(avals), "If", is_selected, then_branch=then_branch, else_branch=else_branch
        )
        return _wrap_results(names, avals)

    return translate_branches(0)


def _add_loop(
    graph: Graph, max_iterations: Any, condition: Any, carry: Values, step: Callable[..., Values]
) -> list[str]:
    """Add a Loop node, and return the names of its final carry and stacked outputs.

    `step(iteration, condition, *carry)` returns the next condition, the next carry, and the
    values to stack.
    """
    with graph.enter_subgraph():
        inputs = [
            Value(graph.generate_name(), (), np.dtype(np.int64)),
            Value(graph.generate_name(), (), np.dtype(bool)),
            *(Value(graph.generate_name(), x.shape, x.dtype) for x in carry),
        ]
        body = graph.build_proto(inputs, step(*inputs))
    output_count = len(body.output) - 1
    return graph.add_node(output_count, "Loop", max_iterations, condition, *carry, body=body)


def _translate_while(graph: Graph, avals: list, operands: Values, **params: Any) -> list[str]:
    condition_constants = operands[: params["cond_nconsts"]]
    body_constants = operands[params["cond_nconsts"] : -len(avals)]
    initial_carry = operands[-len(avals) :]

    def translate_condition(carry: Values) -> Value:
        (condition,) = _translate_jaxpr(graph, params["cond_jaxpr"], [*condition_constants, *carry])
        if condition.shape:
            raise NotImplementedError("a while loop under vmap whose condition is batched")
        return condition

    def step(iteration: Value, condition: Value, *carry: Value) -> Values:
        next_carry = _translate_jaxpr(graph, params["body_jaxpr"], [*body_constants, *carry])
        return [translate_condition(next_carry), *next_carry]

    return _add_loop(graph, "", translate_condition(initial_carry), initial_carry, step)


def _translate_scan(
    graph: Graph, avals: list, operands: Values, jaxpr: Any, length: Any, reverse: bool, **_: Any
) -> list[str]:
    # Scanned inputs and stacked outputs have one more axis outside the loop than inside it.
    carry_count = sum(x.ndim == y.ndim for x, y in zip(avals, jaxpr.out_avals, strict=True))
    carry_end = sum(len(x.shape) == y.ndim for x, y in zip(operands, jaxpr.in_avals, strict=True))
    constants = operands[: carry_end - carry_count]
    initial_carry = operands[carry_end - carry_count : carry_end]
    scanned = operands[carry_end:]

    def orient_sequence(sequence: Any) -> str:
        return reverse_axes(graph, sequence, [0]) if reverse else graph.get_tensor(sequence)

    sequences = [orient_sequence(x) for x in scanned]

    def step(iteration: Value, condition: Value, *carry: Value) -> Values:
        items = [
            Value(graph("Gather", name, iteration), x.shape[1:], x.dtype)
            for name, x in zip(sequences, scanned, strict=True)
        ]
        return [condition, *_translate_jaxpr(graph, jaxpr, [*constants, *carry, *items])]

    iteration_count = graph("Squeeze", graph.make_int_vector([length]))
    results = _add_loop(graph, iteration_count, True, initial_carry, step)
    return results[:carry_count] + [orient_sequence(x) for x in results[carry_count:]]


_CONTROL_FLOW_RULES: dict[str, Callable[..., list]] = {
    "cond": _translate_cond,
    "while": _translate_while,
    "scan": _translate_scan,
}
