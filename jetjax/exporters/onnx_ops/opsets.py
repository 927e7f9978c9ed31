"""Choosing the oldest opset that can express a graph, since experiments pin old onnxruntimes."""

from collections.abc import Iterator, Mapping

import onnx
from onnx import helper, numpy_helper

# onnxruntime supports both from release 1.9, opset 16 from 1.11, and opset 18 from 1.14.
_MIN_OPSET = 15
_IR_VERSION = 8
_SCATTER_OPSETS = {b"add": 16, b"mul": 16, b"min": 18, b"max": 18}
# From opset 18 these take their axes as an input, and before it as an attribute.
_REDUCTIONS = ("ReduceMax", "ReduceMin", "ReduceProd")


def make_model(
    graph: onnx.GraphProto, constants: Mapping[str, onnx.TensorProto]
) -> onnx.ModelProto:
    """Wrap `graph`, of opset 18, and the `constants` it reads in a model of the oldest opset."""
    nodes = list(_iterate_nodes(graph))
    opset = max(map(_get_required_opset, nodes))
    if opset < 18:
        for node in nodes:
            if node.op_type in _REDUCTIONS:
                axes = numpy_helper.to_array(constants[node.input.pop()]).tolist()
                node.attribute.append(helper.make_attribute("axes", axes))
    used_names = {name for node in nodes for name in node.input}
    graph.initializer.extend(x for name, x in constants.items() if name in used_names)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g)


def _get_required_opset(node: onnx.NodeProto) -> int:
    if node.op_type == "ScatterElements" and node.attribute:
        return _SCATTER_OPSETS[helper.get_node_attr_value(node, "reduction")]
    return 18 if node.op_type.startswith("Bitwise") else _MIN_OPSET
