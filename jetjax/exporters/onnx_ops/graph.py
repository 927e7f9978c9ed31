"""A builder of ONNX graphs whose dimensions may be JAX's symbolic ones."""

import ast
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from jax.export import is_symbolic_dim
from onnx import helper, numpy_helper

_BINARY_OPS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


class Value(NamedTuple):
    """A tensor of the graph.

    Attributes:
        needs_broadcast: whether the tensor may still have length 1 on some axes of `shape`. ONNX's
            elementwise operators broadcast implicitly, so few broadcasts are materialized.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    needs_broadcast: bool = False


class Graph:
    """Collects nodes and constants, and eliminates common subexpressions.

    Attributes:
        symbols: the name of the tensor that holds each symbolic dimension.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple, onnx.TensorProto] = {}
        self.symbols: dict[str, str] = {}
        self._outputs_by_node = ChainMap[str, list[str]]()
        self._main_scope = self.nodes, self._outputs_by_node
        self._reshape_sources: dict[str, str] = {}
        self._name_counter = count()

    def generate_name(self) -> str:
        return f"_{next(self._name_counter)}"

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.add_node(1, op_type, *inputs, **attributes)[0]

    def add_node(
        self, output_count: int, op_type: str, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Add a node and return its output names. Each input is as for `get_tensor`."""
        names = [self.get_tensor(x) for x in inputs]
        if op_type == "Reshape":  # it overrides any preceding changes of shape
            names[0] = self._reshape_sources.get(names[0], names[0])
        key = repr((op_type, names, {k: getattr(x, "name", x) for k, x in attributes.items()}))
        # onnxruntime warns if a subgraph reads both the input and the output of an outer Cast.
        cache = self._outputs_by_node.maps[0] if op_type == "Cast" else self._outputs_by_node
        if key not in cache:
            cache[key] = [self.generate_name() for _ in range(output_count)]
            self.nodes.append(helper.make_node(op_type, names, cache[key], **attributes))
            if op_type in ("Reshape", "Squeeze", "Unsqueeze"):
                self._reshape_sources[cache[key][0]] = self._reshape_sources.get(names[0], names[0])
        return cache[key]

    def get_tensor(self, source: Any) -> str:
        """Return the tensor name for a name, a constant, or a `Value`, which is broadcast."""
        if isinstance(source, Value):
            if source.needs_broadcast:
                return self("Expand", source.name, self.make_int_vector(source.shape))
            return source.name
        if isinstance(source, str):
            return source
        array = np.asarray(source)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self.generate_name())
        return self.constants[key].name

    def cast_tensor(self, name: str, dtype: Any) -> str:
        """Cast a tensor to `dtype`, immediately if it is a constant."""
        for constant in self.constants.values():
            if constant.name == name:
                with np.errstate(over="ignore"):  # overflow to infinity is the intended result
                    return self.get_tensor(numpy_helper.to_array(constant).astype(dtype))
        return self("Cast", name, to=_get_element_type(dtype))

    def make_int_vector(self, values: Sequence[Any]) -> str:
        """Return an int64 vector, as ONNX takes shapes and axes. The values may be symbolic."""
        if not any(map(is_symbolic_dim, values)):
            return self.get_tensor(np.array(values, np.int64))
        expressions = (ast.parse(str(x).replace("^", "**"), mode="eval").body for x in values)
        # Dimensions are loop-invariant, so they are computed once, in the main graph.
        with self._enter_scope(*self._main_scope):
            return self("Concat", *map(self._evaluate_dimension, expressions), axis=0)

    def _evaluate_dimension(self, expression: ast.expr) -> str:
        evaluate = self._evaluate_dimension
        match expression:
            case ast.Name(symbol):
                return self.symbols[symbol]
            case ast.BinOp(left, operator, right):
                return self(_BINARY_OPS[type(operator)], evaluate(left), evaluate(right))
            case ast.UnaryOp(ast.USub(), operand):
                return self("Neg", evaluate(operand))
            case ast.Call(ast.Name("floordiv"), operands):
                dividend, divisor = map(evaluate, operands)
                return self("Div", self("Sub", dividend, self("Mod", dividend, divisor)), divisor)
            case ast.Call(ast.Name("min" | "max" | "mod" as function), operands):
                return self(function.title(), *map(evaluate, operands))
        return self.make_int_vector([ast.literal_eval(expression)])

    def enter_subgraph(self) -> AbstractContextManager[None]:
        """Collect the nodes of a loop body or a branch separately from the enclosing graph's."""
        return self._enter_scope([], self._outputs_by_node.new_child())

    @contextmanager
    def _enter_scope(self, nodes: list, outputs_by_node: ChainMap) -> Iterator[None]:
        previous_scope = self.nodes, self._outputs_by_node
        self.nodes = nodes
        self._outputs_by_node = outputs_by_node
        yield
        self.nodes, self._outputs_by_node = previous_scope

    def build_proto(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> onnx.GraphProto:
        """Return the current nodes as a graph, without those that no output depends on."""
        results = [x._replace(name=self.generate_name()) for x in outputs]
        for output, result in zip(outputs, results, strict=True):
            source = self.get_tensor(output)
            self.nodes.append(helper.make_node("Identity", [source], [result.name]))
        live_names = {x.name for x in results}
        live_nodes = []
        for node in reversed(self.nodes):
            if live_names.intersection(node.output):
                live_nodes.append(node)
                live_names.update(iterate_input_names(node))
        return helper.make_graph(
            live_nodes[::-1],
            self.generate_name(),
            [_make_value_info(x) for x in inputs],
            [_make_value_info(x) for x in results],
        )


def iterate_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the name of every tensor that `node` or its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from iterate_input_names(inner_node)


def _get_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_value_info(value: Value) -> onnx.ValueInfoProto:
    shape = [str(n) if is_symbolic_dim(n) else n for n in value.shape]
    return helper.make_tensor_value_info(value.name, _get_element_type(value.dtype), shape)
