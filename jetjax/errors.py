"""The exception for invalid input, and validation helpers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid input. The message is one line with the file, the location in it and the cause."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any `InputError` raised in the block with `source`, such as a path."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless `value`, of the parameter `name`, is one of `choices`."""
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(map(str, choices))}")


def check_minimum(name: str, value: float, minimum: float) -> None:
    """Raise `InputError` if `value`, of the parameter `name`, is below `minimum` or is NaN."""
    if not value >= minimum:
        raise InputError(f"{name} must be at least {minimum}, not {value}")
