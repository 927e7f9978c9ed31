"""Formatting of a value with the significant digits that its uncertainty supports."""

from math import floor, inf, log10


def format_with_error(value: float, error: float, sign: str = "") -> str:
    """Format "value ± error" by the Particle Data Group's rounding rule.

    The error has two significant digits if its three leading digits are at most 354, and else one.
    `sign` is the sign option of Python's format specification.

    >>> [format_with_error(*x) for x in [(267.3, 197.8), (0.96124, 0.00087), (87.4, 9.7), (0.5, 0)]]
    ['270 ± 200', '0.9612 ± 0.0009', '87 ± 10', '0.5']
    """
    if not 0 < error < inf:
        return f"{value:{sign}.4g}"
    exponent = floor(log10(error))
    decimals = 1 - exponent if error < 3.55 * 10.0**exponent else -exponent
    spec = f",.{max(decimals, 0)}f"
    rounded_value = round(value, decimals) + 0  # the addition converts -0.0 to 0.0
    return f"{rounded_value:{sign}{spec}} ± {round(error, decimals):{spec}}"
