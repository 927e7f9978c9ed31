"""Rules for the primitives that map to one or a few ONNX nodes, other than elementwise ones.

A rule takes the graph, the shape and dtype of its first result, and the primitive's operands and
parameters. It returns the tensor name of each result.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from string import ascii_lowercase
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim

from jetjax.exporters.onnx_ops.graph import Graph, Value

Axes = Sequence[int]


def _translate_broadcast(
    graph: Graph, out: Any, operand: Value, broadcast_dimensions: Axes, **_: Any
) -> Value:
    name = operand.name
    if new_axes := [axis for axis in range(out.ndim) if axis not in broadcast_dimensions]:
        name = graph("Unsqueeze", name, graph.make_int_vector(new_axes))
    lengths = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    expands = any(lengths.get(axis, 1) != length for axis, length in enumerate(out.shape))
    return Value(name, out.shape, out.dtype, operand.needs_broadcast or expands)


def _translate_iota(graph: Graph, out: Any, dimension: int, **_: Any) -> Value:
    length = out.shape[dimension]
    stop = graph("Squeeze", graph.make_int_vector([length]))
    indices = graph.cast_tensor(graph("Range", np.int64(0), stop, np.int64(1)), out.dtype)
    return _translate_broadcast(graph, out, Value(indices, (length,), out.dtype), [dimension])


def _translate_dimension(graph: Graph, out: Any, dim: Any) -> str:
    return graph.cast_tensor(graph("Squeeze", graph.make_int_vector([dim])), out.dtype)


def _translate_reshape(
    graph: Graph, out: Any, operand: Value, dimensions: Axes | None = None, **_: Any
) -> str:
    transposed = operand if dimensions is None else graph("Transpose", operand, perm=dimensions)
    return graph("Reshape", transposed, graph.make_int_vector(out.shape), allowzero=1)


def _translate_squeeze(graph: Graph, out: Any, operand: Value, dimensions: Axes) -> str:
    return graph("Squeeze", operand, graph.make_int_vector(dimensions))


def _translate_slice(graph: Graph, out: Any, operand: Value, **params: Any) -> str:
    axes = _find_sliced_axes(operand, out)
    if not axes:
        return graph.get_tensor(operand)
    bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * out.ndim
    starts, ends, steps = (graph.make_int_vector([x[axis] for axis in axes]) for x in bounds)
    return graph("Slice", operand, starts, ends, graph.make_int_vector(axes), steps)


def _translate_dynamic_slice(
    graph: Graph, out: Any, operand: Value, *start_indices: Value, **_: Any
) -> str:
    axes = _find_sliced_axes(operand, out)
    if not axes:
        return graph.get_tensor(operand)
    vectors = (graph("Unsqueeze", start_indices[axis], graph.make_int_vector([0])) for axis in axes)
    requested_starts = graph.cast_tensor(graph("Concat", *vectors, axis=0), np.int64)
    max_starts = graph.make_int_vector([operand.shape[axis] - out.shape[axis] for axis in axes])
    starts = graph("Max", graph("Min", requested_starts, max_starts), np.int64(0))
    ends = graph("Add", starts, graph.make_int_vector([out.shape[axis] for axis in axes]))
    return graph("Slice", operand, starts, ends, graph.make_int_vector(axes))


def _find_sliced_axes(operand: Value, out: Any) -> list[int]:
    return [axis for axis, length in enumerate(out.shape) if length != operand.shape[axis]]


def reverse_axes(graph: Graph, tensor: Any, axes: Axes) -> str:
    """Reverse `tensor` along `axes`."""
    minus_ones = graph.make_int_vector([-1] * len(axes))
    ends = graph.make_int_vector([-(2**62)] * len(axes))
    return graph("Slice", tensor, minus_ones, ends, graph.make_int_vector(axes), minus_ones)


def _translate_pad(
    graph: Graph, out: Any, operand: Value, fill_value: Value, padding_config: Sequence[Axes]
) -> str:
    before, after, interior = zip(*padding_config, strict=True)
    if any(interior):
        raise NotImplementedError(f"pad with interior padding {interior}")
    return graph("Pad", operand, graph.make_int_vector(before + after), fill_value)


def _reduce_axes(graph: Graph, op_type: str, tensor: Any, axes: Axes) -> str:
    if not axes:  # ONNX would reduce over all axes
        return graph.get_tensor(tensor)
    return graph(op_type, tensor, graph.make_int_vector(axes), keepdims=0)


def _translate_sum(graph: Graph, out: Any, operand: Value, axes: Axes, **_: Any) -> str:
    if out.dtype != np.int32:
        return _reduce_axes(graph, "ReduceSum", operand, axes)
    # onnxruntime saturates on overflow, whereas XLA and this cast wrap.
    total = _reduce_axes(graph, "ReduceSum", cast_value(graph, operand, np.dtype(np.int64)), axes)
    return graph.cast_tensor(total, out.dtype)


def _translate_product(graph: Graph, out: Any, operand: Value, axes: Axes, **_: Any) -> str:
    if out.dtype.kind == "f":
        return _reduce_axes(graph, "ReduceProd", operand, axes)
    # onnxruntime's ReduceProd rounds and saturates large integers, so the product is unrolled.
    product = graph.get_tensor(operand)
    for axis in sorted(axes, reverse=True):
        length = operand.shape[axis]
        if is_symbolic_dim(length) or not length:
            raise NotImplementedError(f"an integer product over an axis of length {length}")
        factors = [graph("Gather", product, np.int64(n), axis=axis) for n in range(length)]
        product = reduce(partial(graph, "Mul"), factors)
    return product


def _translate_extremum(
    op_type: str, graph: Graph, out: Any, operand: Value, axes: Axes, **_: Any
) -> str:
    extremum = Value(_reduce_axes(graph, op_type, operand, axes), out.shape, out.dtype)
    return _override_nan_rows(graph, operand, axes, extremum, lambda _: np.array(np.nan, out.dtype))


def _translate_argmax(
    op_type: str, graph: Graph, out: Any, operand: Value, axes: Axes, **_: Any
) -> str:
    def find_first_nan(is_nan: str) -> str:
        return graph("ArgMax", is_nan, axis=axes[0], keepdims=0)

    indices = Value(graph(op_type, operand, axis=axes[0], keepdims=0), out.shape, np.dtype("int64"))
    corrected_indices = _override_nan_rows(graph, operand, axes, indices, find_first_nan)
    return graph.cast_tensor(corrected_indices, out.dtype)


def _override_nan_rows(
    graph: Graph, operand: Value, axes: Axes, result: Value, override: Callable[[str], Any]
) -> str:
    """Replace `result` by `override(is_nan)` where `operand` has a NaN along `axes`.

    JAX's extrema propagate NaN, and onnxruntime's skip it. The correction is in a branch, so that
    an array without NaN costs only its L1 norm, which is NaN exactly if an element is.
    """
    if operand.dtype.kind != "f":
        return result.name
    has_any_nan = graph("IsNaN", graph("ReduceL1", operand, keepdims=0))
    with graph.enter_subgraph():
        is_nan = graph.cast_tensor(graph("IsNaN", operand), np.int32)
        has_nan = graph.cast_tensor(_reduce_axes(graph, "ReduceMax", is_nan, axes), bool)
        corrected = result._replace(name=graph("Where", has_nan, override(is_nan), result))
        then_branch = graph.build_proto([], [corrected])
    with graph.enter_subgraph():
        else_branch = graph.build_proto([], [result])
    return graph("If", has_any_nan, then_branch=then_branch, else_branch=else_branch)


def _translate_cumsum(graph: Graph, out: Any, operand: Value, axis: int, reverse: bool) -> str:
    return graph("CumSum", operand, axis, reverse=int(reverse))


def _translate_top_k(
    graph: Graph, out: Any, operand: Value, k: int, axis: int = -1, **_: Any
) -> list[str]:
    values, indices = graph.add_node(2, "TopK", operand, graph.make_int_vector([k]), axis=axis)
    return [values, graph.cast_tensor(indices, np.int32)]


def _translate_sort(
    graph: Graph, out: Any, *operands: Value, dimension: int, num_keys: int, **_: Any
) -> list[str]:
    """Sort by each key in turn, from the last. TopK breaks ties by index, so it is stable."""
    length = graph.make_int_vector([out.shape[dimension]])
    keys: list[Any] = []
    for key in operands[:num_keys]:
        if key.dtype.kind == "f":  # JAX sorts NaN last, and TopK does not define its order
            is_nan = graph("IsNaN", key)
            keys.append(graph.cast_tensor(is_nan, np.int32))
            keys.append(graph("Where", is_nan, np.array(0, key.dtype), key))
        else:
            keys.append(key)

    def sort_indices(key: Any) -> str:
        return graph.add_node(2, "TopK", key, length, axis=dimension, largest=0)[1]

    def gather_elements(tensor: Any, indices: str) -> str:
        return graph("GatherElements", tensor, indices, axis=dimension)

    order = sort_indices(keys.pop())
    for key in reversed(keys):
        order = gather_elements(order, sort_indices(gather_elements(key, order)))
    return [gather_elements(x, order) for x in operands]


def _translate_dot(
    graph: Graph, out: Any, left: Value, right: Value, dimension_numbers: Any, **_: Any
) -> str:
    left, right = (cast_value(graph, x, out.dtype) for x in (left, right))
    contracted, batch = (list(zip(*axes, strict=True)) for axes in dimension_numbers)
    contracts_last_axis = [axis for axis, _ in contracted] == [len(left.shape) - 1]
    if contracts_last_axis and not batch and len(right.shape) == 2:
        return graph("MatMul", left, graph("Transpose", right) if contracted[0][1] else right)
    left_labels = ascii_lowercase[: len(left.shape)]
    right_labels = list(ascii_lowercase[len(left.shape) :][: len(right.shape)])
    for left_axis, right_axis in contracted + batch:
        right_labels[right_axis] = left_labels[left_axis]
    labels = [left_labels[axis] for axis, _ in batch]
    labels += [
        x for x in (*left_labels, *right_labels) if (x in left_labels) != (x in right_labels)
    ]
    equation = f"{left_labels},{''.join(right_labels)}->{''.join(labels)}"
    return graph("Einsum", left, right, equation=equation)


def _translate_convolution(
    graph: Graph, out: Any, images: Value, kernel: Value, **params: Any
) -> str:
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise NotImplementedError("a convolution with lhs_dilation or batch_group_count above 1")
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    convolved = graph(
        "Conv",
        graph("Transpose", images, perm=image_axes),
        graph("Transpose", kernel, perm=kernel_axes),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph("Transpose", convolved, perm=np.argsort(output_axes).tolist())


def _translate_max_pool(graph: Graph, out: Any, operand: Value, **params: Any) -> str:
    """Translate a max pool in Flax's layout, (jets, ..., channels)."""
    window = params["window_dimensions"]
    strides = params["window_strides"]
    padding = params["padding"]
    dilations = (*params["base_dilation"], *params["window_dilation"])
    is_spatial = {window[0], window[-1], strides[0], strides[-1], *dilations} == {1}
    if not is_spatial or any((*padding[0], *padding[-1])):
        raise NotImplementedError("a max pool with dilation, or over the first or last axis")
    axes = range(out.ndim)
    pooled = graph(
        "MaxPool",
        graph("Transpose", operand, perm=[0, axes[-1], *axes[1:-1]]),
        kernel_shape=window[1:-1],
        strides=strides[1:-1],
        pads=np.transpose(padding[1:-1]).ravel().tolist(),
    )
    return graph("Transpose", pooled, perm=[0, *axes[2:], 1])


def _translate_put_rows(
    graph: Graph, out: Any, table: Value, rows: Value, updates: Value, reduction: str
) -> str:
    """Use ScatterElements, because onnxruntime's ScatterND has a data race on repeated rows."""
    indices = graph("Expand", rows, graph.make_int_vector(updates.shape))
    attributes = {} if reduction == "none" else {"reduction": reduction}  # new in opset 16
    return graph("ScatterElements", table, indices, updates, **attributes)


def cast_value(graph: Graph, value: Value, dtype: np.dtype) -> Value:
    """Cast `value` to `dtype` without materializing a pending broadcast."""
    if value.dtype == dtype:
        return value
    return value._replace(name=graph.cast_tensor(value.name, dtype), dtype=dtype)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _translate_broadcast,
    "iota": _translate_iota,
    "dim_as_value": _translate_dimension,
    "reshape": _translate_reshape,
    "squeeze": _translate_squeeze,
    "transpose": lambda graph, out, x, permutation: graph("Transpose", x, perm=permutation),
    "concatenate": lambda graph, out, *parts, dimension: graph("Concat", *parts, axis=dimension),
    "slice": _translate_slice,
    "dynamic_slice": _translate_dynamic_slice,
    "rev": lambda graph, out, x, dimensions: reverse_axes(graph, x, dimensions),
    "pad": _translate_pad,
    "reduce_sum": _translate_sum,
    "reduce_prod": _translate_product,
    "reduce_max": partial(_translate_extremum, "ReduceMax"),
    "reduce_min": partial(_translate_extremum, "ReduceMin"),
    "reduce_or": partial(_translate_extremum, "ReduceMax"),
    "reduce_and": partial(_translate_extremum, "ReduceMin"),
    "argmax": partial(_translate_argmax, "ArgMax"),
    "argmin": partial(_translate_argmax, "ArgMin"),
    "cumsum": _translate_cumsum,
    "top_k": _translate_top_k,
    "sort": _translate_sort,
    "dot_general": _translate_dot,
    "conv_general_dilated": _translate_convolution,
    "reduce_window_max": _translate_max_pool,
    "take_rows": lambda graph, out, table, rows: graph("Gather", table, rows),
    "put_rows": _translate_put_rows,
    "platform_index": lambda graph, out, **_: graph.get_tensor(np.int32(0)),
}
