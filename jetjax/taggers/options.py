"""The options of a tagger, which are the parameters of the function that defines it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import msgspec
import numpy as np

from jetjax.errors import InputError


def convert_options(factory: Callable, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of `factory`: its value in `options`, converted, or its default.

    A string is converted to the parameter's type. For a sequence it is "16,16" or "[16,16]".
    `name` is the tagger's, for error messages.
    """
    declared = inspect.signature(factory, eval_str=True).parameters.values()
    parameters = {x.name: x for x in declared if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    unknown = {option: value for option, value in options.items() if option not in parameters}
    if unknown and not any(x.kind is x.VAR_KEYWORD for x in declared):
        raise InputError(
            f"{name} has no option {min(unknown)!r}; it has {', '.join(parameters) or 'none'}"
        )
    converted = {}
    for option, parameter in parameters.items():
        value = options.get(option, parameter.default)
        if value is parameter.empty:
            raise InputError(f"{name} requires the option {option}")
        try:
            converted[option] = _convert_value(value, _get_option_type(parameter))
        except msgspec.ValidationError as error:
            raise InputError(f"{name}: option {option} cannot be {value!r}: {error}") from error
    return converted | unknown


def parse_list(text: str) -> list[Any]:
    """Split `text` at the commas outside any brackets. An item in square brackets is a list too.

    >>> parse_list("[16, 16]"), parse_list("[8,8],[4]"), parse_list("x[0],max(a,b)")
    (['16', '16'], [['8', '8'], ['4']], ['x[0]', 'max(a,b)'])
    """
    items = _parse_items(text)
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _parse_items(text: str) -> list[Any]:
    items, depth = [""], 0
    for character in text:
        depth += (character in "[(") - (character in "])")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    items = [item.strip() for item in items]
    if not items[-1]:
        items.pop()
    return [_parse_item(item) for item in items]


def _parse_item(text: str) -> str | list[Any]:
    if text.startswith("[") and text.endswith("]"):
        return _parse_items(text[1:-1])
    return text[1:-1] if text[:1] + text[-1:] in ("''", '""') else text


def _get_option_type(parameter: inspect.Parameter) -> Any:
    """Return the annotation, or else the type of the default value."""

    def infer_type(value: Any) -> Any:
        if isinstance(value, tuple | list) and value:
            return tuple[infer_type(value[0]), ...]  # type: ignore[misc]
        return type(value) if isinstance(value, bool | int | float | str | tuple | list) else Any

    is_annotated = parameter.annotation is not parameter.empty
    return parameter.annotation if is_annotated else infer_type(parameter.default)


def _convert_value(value: Any, option_type: Any) -> Any:
    value = jax.tree.map(lambda x: np.asarray(x).tolist(), value)
    try:
        return msgspec.convert(value, option_type, strict=False)
    except msgspec.ValidationError:
        # A scalar is a list of one item, and "[8,8]" may be the only item of a nested list.
        lists = [parse_list(value), _parse_items(value)] if isinstance(value, str) else [[value]]
        for items in lists:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(items, option_type, strict=False)
        raise
