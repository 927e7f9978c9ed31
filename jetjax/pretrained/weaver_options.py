"""The options of weaver's nets that leave no trace in the weights.

They are read from the syntax tree of a network config, which is never executed.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jetjax.errors import InputError

_MAX_BYTES = 2**20
_MAX_EVALUATED_NODES = 200  # per argument, which also bounds the depth

PUBLISHED_OPTIONS: dict[str, dict[str, Any]] = {
    "particlenet": {"neighbours": 16, "use_counts": True},
    "part": {
        "activation": "gelu",
        "head_activation": "relu",
        "pair_activation": True,
        "remove_self_pair": False,
        "block_ids_with_attn_mask": None,
        "interleave_heads": False,
        "heads": 8,
    },
}
# The defaults of the constructors' arguments in weaver-core 0.4 and 0.5.
_WEAVER_DEFAULTS: dict[str, Any] = {
    "use_counts": True,
    "num_heads": 8,
    "activation": "gelu",
    "fc_params": (),
    "use_pre_activation_pair": True,
    "remove_self_pair": False,
    "block_ids_with_attn_mask": None,
    "block_params": None,
    "cls_block_params": None,
}
# A config that sets none of these builds its net elsewhere, so the defaults may not apply.
_SIZE_ARGUMENTS = {"conv_params", "embed_dims", "num_heads", "num_layers"}


class _UnknownValueError(Exception):
    """The value of an argument depends on running the network config."""


def read_network_options(path: Path, tagger: str) -> dict[str, Any]:
    """Return those of `PUBLISHED_OPTIONS[tagger]` that the network config `path` determines."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError("is not a weaver network config, which is a Python file of under 1 MB")
    try:
        arguments = _Arguments(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"is not a weaver network config, which is Python: {error}") from error
    readers = {
        "neighbours": lambda: _merge_equal([x[0] for x in arguments.get_value("conv_params")]),
        "head_activation": lambda: _get_head_activation(arguments.get_value("fc_params")),
        "pair_activation": lambda: (
            not _require_known(arguments.get_value("use_pre_activation_pair"))
        ),
        "activation": lambda: _get_activation(arguments),
        "heads": lambda: arguments.get_value("num_heads"),
    }
    options = {}
    for name in PUBLISHED_OPTIONS[tagger]:
        try:
            value = readers[name]() if name in readers else arguments.get_value(name)
            options[name] = _require_known(value)
        except _UnknownValueError, TypeError, IndexError:
            continue
    return options


def _require_known(value: Any) -> Any:
    if value is ...:
        raise _UnknownValueError
    return tuple(map(_require_known, value)) if isinstance(value, tuple) else value


def _merge_equal(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else tuple(values)


def _get_head_activation(layers: tuple[tuple, ...]) -> str:
    activation = _merge_equal([x[2] if len(x) > 2 else "relu" for x in layers] or ["relu"])
    if isinstance(_require_known(activation), tuple):
        raise InputError(f"`fc_params` has the activations {activation}, but only one is supported")
    return activation


def _get_activation(arguments: _Arguments) -> str:
    if arguments.has_nested_activation:
        raise InputError("`block_params` or `cls_block_params` sets its own `activation`")
    for name in ("block_params", "cls_block_params"):
        _require_known(arguments.get_value(name))
    return arguments.get_value("activation")


class _Arguments:
    """The values bound to each name, as a keyword, a dict key or a variable. `...` is unknown."""

    def __init__(self, tree: ast.AST) -> None:
        self._keywords: dict[str, list[ast.expr | None]] = defaultdict(list)
        self._variables: dict[str, list[ast.expr | None]] = defaultdict(list)
        assigned: dict[ast.AST, ast.expr] = {}
        for node in ast.walk(tree):  # parents come first
            match node:
                case ast.Assign(targets=targets, value=value):
                    assigned |= dict.fromkeys(targets, value)
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    self._variables[name].append(assigned.get(node))
                case ast.Subscript(slice=ast.Constant(value=str(name)), ctx=ast.Store()):
                    self._keywords[name].append(assigned.get(node))
                case ast.Call(
                    func=ast.Attribute(attr="setdefault"), args=[ast.Constant(str(name)), value]
                ):
                    self._keywords[name].append(value)
            for name, value in _iterate_entries(node):
                self._keywords[name].append(value)
        self.has_nested_activation = any(
            "activation" in dict(_iterate_entries(node))
            for name in ("block_params", "cls_block_params")
            for node in (*self._keywords.get(name, ()), *self._variables.get(name, ()))
        )

    def get_value(self, name: str) -> Any:
        """Return the value of the constructor's argument `name`, if all bindings agree."""
        if name in self._keywords:
            return self._evaluate_all(
                self._keywords[name], iter(range(_MAX_EVALUATED_NODES, 0, -1))
            )
        return _WEAVER_DEFAULTS.get(name, ...) if _SIZE_ARGUMENTS & self._keywords.keys() else ...

    def _evaluate_all(self, nodes: list[ast.expr | None], budget: Iterator[int]) -> Any:
        values = {self._evaluate_node(node, budget) for node in nodes}
        return values.pop() if len(values) == 1 else ...

    def _evaluate_node(self, node: ast.expr | None, budget: Iterator[int]) -> Any:
        match node if next(budget, 0) else None:
            case ast.Constant(value=value):
                return value
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(self._evaluate_node(item, budget) for item in items)
            case ast.Dict() | ast.Call(func=ast.Name("dict")):
                return "dict"
            case ast.Name(id=name):
                return self._evaluate_all(self._variables.get(name, []), budget)
            case ast.Call(func=ast.Attribute(ast.Name("kwargs"), "get" | "pop"), args=[_, default]):
                return self._evaluate_node(default, budget)
        return ...


def _iterate_entries(node: ast.AST | None) -> Iterator[tuple[str, ast.expr]]:
    """Yield the keyword arguments of a call, or the entries of a dict whose keys are strings."""
    if isinstance(node, ast.Call):
        yield from ((x.arg, x.value) for x in node.keywords if x.arg)
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield key.value, value
