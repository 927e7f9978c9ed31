"""Arithmetic on named columns, for dataset configs, taggers' inputs and weaver's configs.

An expression has Python's syntax, but is never executed: `parse_expression` translates it to a
tree of whitelisted operations, which `Expression.evaluate` applies to NumPy or JAX arrays.

>>> expression = parse_expression("where(X[0] > 1, X[1] * jets.pt, 0)")
>>> expression.names
('X', 'jets.pt')
>>> expression.evaluate({"X": np.array([[[2, 0.5], [0, 0.1]]]), "jets.pt": np.array([100.0])})
array([[50.,  0.]])
"""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax import kinematics
from jetjax.errors import InputError
from jetjax.kinematics import AnyArray

MAX_LENGTH = 4000  # characters
MAX_DEPTH = 100  # nested operations; a sum of n terms has depth n

_MAX_INTEGER_EXPONENT = 64
_MODULE_PREFIX = re.compile(r"^(np|numpy|jnp|ak|awkward|math)\.")
_CONSTANTS = {"pi": math.pi, "np.pi": math.pi, "math.pi": math.pi, "np.e": math.e}
_CONSTANTS |= {"np.inf": math.inf, "np.nan": math.nan}
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"},
    **{ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.Pow: "power"},
    **{ast.USub: "negative", ast.UAdd: "positive"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal"},
    **{ast.Gt: "greater", ast.GtE: "greater_equal"},
    **{ast.And: "logical_and", ast.Or: "logical_or", ast.Not: "logical_not"},
    **{ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.Invert: "invert"},
    **{ast.LShift: "left_shift", ast.RShift: "right_shift"},
}
_BITWISE = {"bitwise_and", "bitwise_or", "invert", "left_shift", "right_shift"}
_FLOAT_FUNCTIONS = """exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh
    arcsin arccos arctan arcsinh arctanh""".split()  # noqa: SIM905
_OTHER_UNARY_FUNCTIONS = """abs sign square floor ceil rint isnan isfinite nan_to_num logical_not
    ones_like zeros_like sum num""".split()  # noqa: SIM905
# The argument count of each function.
FUNCTIONS = {
    **dict.fromkeys(_FLOAT_FUNCTIONS + _OTHER_UNARY_FUNCTIONS, 1),
    **dict.fromkeys(("hypot", "arctan2", "power", "minimum", "maximum", "delta_phi"), 2),
    **dict.fromkeys(("logical_and", "logical_or"), 2),
    **dict.fromkeys(("where", "clip"), 3),
}
_FLOAT_OPERATIONS = {*_FLOAT_FUNCTIONS, "divide", "power", "hypot", "arctan2", "delta_phi"}


class Reference(NamedTuple):
    """A column that an expression reads, with its NumPy index: `X[2]` has the index (..., 2)."""

    name: str
    indices: tuple[Any, ...] = ()


class _Node(NamedTuple):
    """An operation on `operands`, or a leaf whose `value` is a number or a `Reference`."""

    position: int
    value: Any
    operands: tuple[_Node, ...] = ()


class Expression(NamedTuple):
    """A parsed expression. It is hashable, so it can be a static argument of `jax.jit`."""

    text: str
    root: _Node

    @property
    def references(self) -> tuple[Reference, ...]:
        """The distinct columns that are read, each with its index, from left to right."""
        return tuple(dict.fromkeys(leaf.value for leaf in _iterate_references(self.root)))

    @property
    def names(self) -> tuple[str, ...]:
        """The distinct names that are read, from left to right."""
        return tuple(dict.fromkeys(reference.name for reference in self.references))

    def evaluate(
        self,
        columns: Mapping[str, AnyArray],
        sum_constituents: Callable[[AnyArray], AnyArray] | None = None,
    ) -> AnyArray:
        """Evaluate the expression, element by element.

        Operands are aligned at their first axis, so a per-jet array is broadcast over a padded
        per-constituent one. Values are NumPy's, including NaN and infinity. In JAX, the gradient
        is 0 wherever a value or a derivative is not finite, so padding cannot turn it to NaN.

        Args:
            columns: a NumPy or JAX array for each of `names`.
            sum_constituents: sums an array over each jet's real constituents, for `sum` and `num`.

        Returns:
            An array, or a Python number if `names` is empty.
        """
        values = {}
        for leaf in _iterate_references(self.root):
            name, indices = leaf.value
            if name not in columns:
                cause = f"unknown name {name!r}; choose from {', '.join(columns)}"
                raise _create_error(self.text, leaf.position, cause)
            array = columns[name]
            try:
                if indices:
                    np.broadcast_to(0, array.shape)[indices]  # JAX would clamp an invalid index
            except IndexError as error:
                cause = f"{name} has shape {array.shape}: {error}"
                raise _create_error(self.text, leaf.position, cause) from error
            values[leaf.value] = array[indices] if indices else array
        return self.evaluate_references(values, sum_constituents)

    def evaluate_references(
        self,
        values: Mapping[Reference, AnyArray],
        sum_constituents: Callable[[AnyArray], AnyArray] | None = None,
    ) -> AnyArray:
        """Evaluate as `evaluate` does, given the indexed array for each of `references`."""
        return self._evaluate_node(self.root, values, sum_constituents)

    def _evaluate_node(
        self,
        node: _Node,
        values: Mapping[Reference, AnyArray],
        sum_constituents: Callable[[AnyArray], AnyArray] | None,
    ) -> AnyArray:
        if not node.operands:
            return values[node.value] if isinstance(node.value, Reference) else node.value
        operands = [self._evaluate_node(x, values, sum_constituents) for x in node.operands]
        try:
            if node.value != "sum":
                return _apply_operation(node.value, operands)
            if sum_constituents is None:
                raise InputError("a sum over constituents is not available here")
            return sum_constituents(_promote_dtype(operands[0], to_float=False))
        except (TypeError, ValueError, OverflowError) as error:
            cause = str(error).splitlines()[0].strip()
            raise _create_error(self.text, node.position, cause) from error


def parse_expression(text: str) -> Expression:
    """Parse an expression, without running any code.

    Args:
        text: numbers, operators, calls of `FUNCTIONS` (also as `np.log` or `ak.where`) and names.
            A name may be dotted, is quoted in backticks if it is not an identifier, and may have an
            index: `X[2]` and `X[2:5]` select along the last axis, and `X[:, 2, :]` as in NumPy.

    Returns:
        The expression. Invalid `text` raises an `InputError` that gives the position.
    """
    text = text.strip()
    if len(text) > MAX_LENGTH:
        raise InputError(f"an expression has {len(text)} characters; the limit is {MAX_LENGTH}")
    # Python parses an ASCII copy of equal length, so its offsets are positions in `text`.
    source = re.sub(r"`[^`]+`|(?![\0-\x7f])\w", lambda match: "_" * len(match[0]), text)
    source = re.sub(r"[^ -~]|[#\\]", "?", re.sub(r"\s", " ", source))
    try:
        tree = ast.parse(source, mode="eval")
    except SyntaxError as error:
        position = error.offset - 1 if error.offset else len(text)
        raise _create_error(text, position, error.msg.split(". ")[0]) from None
    except RecursionError, MemoryError:
        raise _create_error(text, 0, f"the depth exceeds the limit of {MAX_DEPTH}") from None
    return Expression(text, _Translator(text).translate_node(tree.body, 1))


def quote_name(name: str) -> str:
    """Return the expression that reads the column `name`."""
    try:
        is_plain = parse_expression(name).root.value == Reference(name)
    except InputError:
        is_plain = False
    return name if is_plain else f"`{name}`"


def _create_error(text: str, position: int, cause: str) -> InputError:
    excerpt = text if len(text) <= 80 else f"...{text[max(0, position - 30) : position + 30]}..."
    return InputError(f"in the expression {excerpt!r}, at character {position + 1}: {cause}")


def _iterate_references(node: _Node) -> Iterator[_Node]:
    if isinstance(node.value, Reference):
        yield node
    for operand in node.operands:
        yield from _iterate_references(operand)


class _Translator(NamedTuple):
    """Translates Python's syntax tree of `text` to `_Node`s, and rejects all other syntax."""

    text: str

    def create_error(self, node: ast.expr, cause: str) -> InputError:
        return _create_error(self.text, node.col_offset, cause)

    def translate_node(self, node: ast.expr, depth: int) -> _Node:
        if depth > MAX_DEPTH:
            raise self.create_error(node, f"the depth exceeds the limit of {MAX_DEPTH}")

        def apply(operation: str, *operands: ast.expr) -> _Node:
            return self.create_node(
                node, operation, *(self.translate_node(x, depth + 1) for x in operands)
            )

        match node:
            case ast.Constant(value=int() | float() as number):
                if abs(number) >= (2**63 if isinstance(number, int) else math.inf):
                    raise self.create_error(node, "the number is too large")
                return _Node(node.col_offset, number)
            case ast.Name() | ast.Attribute():
                constant = _CONSTANTS.get(self.get_source(node))
                return _Node(node.col_offset, constant or Reference(self.get_name(node)))
            case ast.Subscript(value=column, slice=index):
                return _Node(
                    node.col_offset, Reference(self.get_name(column), self.get_indices(index))
                )
            case ast.UnaryOp(op=operator, operand=operand):
                return apply(_OPERATORS[type(operator)], operand)
            case ast.BinOp(op=ast.BitXor()):
                raise self.create_error(node, "^ is not supported; write a power as x**2")
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], left, right)
            case ast.BoolOp(op=operator, values=[first, *others]):
                right = others[0] if len(others) == 1 else ast.BoolOp(operator, others)
                return apply(_OPERATORS[type(operator)], first, ast.copy_location(right, others[0]))
            case ast.IfExp(test=condition, body=if_true, orelse=if_false):
                return apply("where", condition, if_true, if_false)
            case ast.Compare(ops=operators) if all(type(x) in _OPERATORS for x in operators):
                return self.translate_comparison(node, apply)
            case ast.Call():
                name = self.get_function(node)
                if name == "num":
                    return self.create_node(node, "sum", apply("ones_like", *node.args))
                return apply(name, *node.args)
        raise self.create_error(node, f"{self.get_source(node)[:30]} is not supported")

    def translate_comparison(self, node: ast.Compare, apply: Callable[..., _Node]) -> _Node:
        """Translate `a < b`, or `a < b < c`, whose middle operand must be a column or a number."""
        first = apply(_OPERATORS[type(node.ops[0])], node.left, node.comparators[0])
        if len(node.ops) == 1:
            return first
        if len(node.ops) > 2 or any(x.operands for x in first.operands[1:]):
            cause = "put each comparison in parentheses, as in (a > 1) & (b < 2)"
            raise self.create_error(node, cause)
        second = apply(_OPERATORS[type(node.ops[1])], *node.comparators)
        return self.create_node(node, "logical_and", first, second)

    def create_node(self, node: ast.expr, operation: str, *operands: _Node) -> _Node:
        """Return the operation's node, or its value if all operands are numbers."""
        numbers = [operand.value for operand in operands]
        if operation == "sum" or not all(isinstance(x, int | float) for x in numbers):
            return _Node(node.col_offset, operation, operands)
        try:
            value = _apply_operation(operation, numbers).item()
        except InputError as error:
            raise self.create_error(node, str(error)) from None
        if not math.isfinite(value) and all(map(math.isfinite, numbers)):
            raise self.create_error(node, f"the value of {self.get_source(node)[:30]} is {value}")
        is_integer_power = operation == "power" and all(isinstance(x, int) for x in numbers)
        return _Node(
            node.col_offset, int(value) if is_integer_power and 1 <= abs(value) < 2**53 else value
        )

    def get_source(self, node: ast.expr) -> str:
        return self.text[node.col_offset : node.end_col_offset]

    def get_name(self, node: ast.expr) -> str:
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(self.get_source(node)[-len(node.attr) :])
            node = node.value
        if not isinstance(node, ast.Name):
            raise self.create_error(node, f"expected a name, not {self.get_source(node)[:30]}")
        return ".".join([self.get_source(node), *reversed(parts)]).replace("`", "")

    def get_function(self, call: ast.Call) -> str:
        name = _MODULE_PREFIX.sub("", self.get_name(call.func))
        if name not in FUNCTIONS:
            cause = f"unknown function {name!r}; choose from {', '.join(sorted(FUNCTIONS))}"
            raise self.create_error(call, cause)
        for keyword in call.keywords:
            is_constituent_axis = keyword.arg == "axis" and self.get_source(keyword.value) in (
                "1",
                "-1",
            )
            if name not in ("sum", "num") or not is_constituent_axis:
                raise self.create_error(keyword.value, f"{name} takes no such keyword argument")
        if len(call.args) != FUNCTIONS[name]:
            cause = f"{name} takes {FUNCTIONS[name]} argument(s), not {len(call.args)}"
            raise self.create_error(call, cause)
        return name

    def get_indices(self, node: ast.expr) -> tuple[Any, ...]:
        if not isinstance(node, ast.Tuple):
            return ..., self.get_index(node)
        indices = tuple(map(self.get_index, node.elts))
        if indices[:1] not in ((...,), (slice(None),)) or indices.count(...) > 1:
            raise self.create_error(node, "the first axis is that of the rows, as in X[:, 2, :]")
        return indices

    def get_index(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Slice):
            bounds = (node.lower, node.upper, node.step)
            index = slice(*(x and self.get_integer(x) for x in bounds))
            if index.step == 0:
                raise self.create_error(node, "the step of a slice must not be 0")
            return index
        return ... if self.get_source(node) == "..." else self.get_integer(node)

    def get_integer(self, node: ast.expr) -> int:
        if not re.fullmatch(r"-?[0-9]{1,9}", self.get_source(node)):
            raise self.create_error(node, "an index must be an integer or a slice of integers")
        return int(self.get_source(node))


def _promote_dtype(x: AnyArray, to_float: bool) -> AnyArray:
    """Widen booleans, small integers and float16, whose arithmetic would overflow."""
    if type(x) in (int, float, bool):
        return x + 0
    if jax.numpy.issubdtype(x.dtype, np.floating):
        return x.astype(np.float32) if x.dtype.itemsize < 4 else x
    if x.dtype.kind not in "biu":
        raise InputError("an operand holds text, not numbers")
    if to_float:
        return x.astype(float)
    return x if x.dtype == np.uint64 else x.astype(int)


def _apply_operation(name: str, operands: list[Any]) -> AnyArray:
    xp = kinematics.namespace(*operands)
    if name in _BITWISE:
        if any(xp.result_type(x).kind not in "biu" for x in operands):
            raise InputError(
                "&, |, ~, << and >> take booleans or integers, as in (a > 1) & (b < 2)"
            )
    else:
        operands = [_promote_dtype(x, name in _FLOAT_OPERATIONS) for x in operands]
    if name == "power" and type(operands[0]) is int:
        operands[0] = float(operands[0])
    if name == "power" and type(operands[1]) is int and abs(operands[1]) > _MAX_INTEGER_EXPONENT:
        operands[1] = float(operands[1])  # JAX unrolls an integer power
    rank = max(map(np.ndim, operands))
    operands = [x[..., *[None] * (rank - x.ndim)] if np.ndim(x) else x for x in operands]
    if name == "nan_to_num":  # NumPy's replaces infinity with a number whose square overflows
        return xp.where(abs(operands[0]) < math.inf, operands[0], 0)
    if name == "delta_phi":
        return kinematics.delta_phi(*operands)
    if xp is np:
        with np.errstate(all="ignore"):
            return getattr(np, name)(*operands)
    if name in ("arctan", "arctan2"):  # XLA's are slow or wrong on a CPU
        y, x = xp.broadcast_arrays(*operands, 1.0)[:2]
        return _apply_with_finite_gradient(name, kinematics.angle, [x * 1.0, y * 1.0])
    if name in _FLOAT_OPERATIONS or name in ("multiply", "square"):
        return _apply_with_finite_gradient(name, getattr(xp, name), operands)
    return getattr(xp, name)(*operands)


def _apply_with_finite_gradient(
    name: str, function: Callable[..., Any], operands: list[Any]
) -> jax.Array:
    """Return `function(*operands)`, which is a constant wherever it is not differentiable."""
    is_array = [isinstance(x, jax.Array) for x in operands]

    def call_function(transform: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return function(
            *(transform(x) if a else x for x, a in zip(operands, is_array, strict=True))
        )

    value = call_function(jax.lax.stop_gradient)
    if value.dtype.kind != "f":
        return value
    is_regular = abs(value) < math.inf
    for operand in (x for x in operands if isinstance(x, jax.Array)):
        is_regular &= abs(operand) < math.inf
    if name in ("sqrt", "hypot"):
        is_regular &= value != 0
    if name == "power" and is_array[1]:
        is_regular &= operands[0] > 0
    elif name == "power" and operands[1] < 1:
        is_regular &= operands[0] != 0
    if name in ("arcsin", "arccos"):
        is_regular &= abs(operands[0]) < 1
    differentiable = call_function(lambda x: jax.numpy.where(is_regular, x, 0.5))
    return jax.numpy.where(is_regular, differentiable, value)
