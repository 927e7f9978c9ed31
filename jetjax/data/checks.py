"""Validation of momenta that would otherwise give wrong features without an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jetjax.errors import InputError

MAX_CONSTITUENTS = 16_384
CHECKED_JET_COUNT = 200  # enough jets to detect a wrong coordinate system or unit

# Maps a jet's index to its location in an error message, such as "event 7, jet 1".
JetLocator = Callable[[int], str]

_ORDER_HINT = "p4 must be in the order px, py, pz, E"
_MAX_JET_PT = 7000.0  # GeV: the LHC's beam energy
_MAX_MEDIAN_CONSTITUENT_PT = 200.0  # GeV


class JetError(InputError):
    """An error in one jet. Its message is the jet's location, followed by `detail`.

    Attributes:
        jet_index: the index of the jet in the array that was validated.
        detail: the end of the message, with its leading punctuation.
        location: the start of the message; "jet {jet_index}" by default.
    """

    def __init__(self, jet_index: int | np.integer, detail: str, location: str = "") -> None:
        super().__init__(jet_index, detail, location)  # pickle rebuilds an exception from its args
        self.jet_index, self.detail = int(jet_index), detail
        self.location = location or f"jet {jet_index}"

    def __str__(self) -> str:
        return self.location + self.detail


@contextmanager
def locate_jet_errors(locate: JetLocator) -> Iterator[None]:
    """Replace the location of any `JetError` with `locate(error.jet_index)`."""
    try:
        yield
    except JetError as error:
        raise InputError(locate(error.jet_index) + error.detail) from error.__cause__


def check_sizes(sizes: np.ndarray, locate: JetLocator) -> None:
    """Raise `JetError` for the first jet with more than `MAX_CONSTITUENTS` constituents."""
    is_too_large = sizes > MAX_CONSTITUENTS
    if is_too_large.any():
        index = int(is_too_large.argmax())
        detail = f" has {sizes[index]} constituents; the limit is {MAX_CONSTITUENTS}"
        raise JetError(index, detail, locate(index))


def check_values(
    name: str,
    values: np.ndarray,
    mask: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    locate: JetLocator,
) -> None:
    """Raise `JetError` for the first jet `values[start : start + size]` with a non-finite value."""
    # The extremes reveal any NaN or infinity without allocating an array of the input's size.
    if np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        return
    is_invalid = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1) & mask
    invalid_counts = np.concatenate([[0], np.cumsum(is_invalid)])
    has_invalid = invalid_counts[starts + sizes] > invalid_counts[starts]
    if has_invalid.any():
        index = int(has_invalid.argmax())
        constituent_index = is_invalid[starts[index] :].argmax()
        value = values[starts[index] + constituent_index].tolist()
        detail = f", constituent {constituent_index}: {name} is not finite: {value}"
        raise JetError(index, detail, locate(index))


def check_not_negative(values: np.ndarray, name: str = "pT") -> None:
    """Reject a negative pT or energy. `check_values` reports infinite ones, with their location."""
    minimum = values.min(initial=0)
    if -np.inf < minimum < 0:
        raise InputError(
            f"a constituent's {name} is {minimum:g}, which is negative; if that is padding, "
            f"give a `mask` or pad with zeros, and otherwise check the order of the coordinates"
        )


@np.errstate(all="ignore")
def check_unit(p4: np.ndarray, sizes: np.ndarray) -> None:
    """Reject momenta that look like MeV. Call this only on input whose unit is not stated.

    Args:
        p4: the constituents of all jets or events, concatenated; shape (constituent_count, 4).
        sizes: the number of constituents in each jet or event.
    """
    step = len(sizes) // CHECKED_JET_COUNT + 1
    ends, sizes = np.cumsum(sizes)[::step], sizes[::step]
    rows = np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes)
    pt = np.hypot(p4[rows, 0], p4[rows, 1], dtype=float)
    is_valid = np.isfinite(pt) & (pt > 0)
    if not is_valid.any() or np.median(pt[is_valid]) <= _MAX_MEDIAN_CONSTITUENT_PT:
        return
    summed_pt = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[is_valid], pt[is_valid])
    median_pt = np.median(summed_pt[summed_pt > 0])
    if median_pt > _MAX_JET_PT:
        raise InputError(
            f"the median summed pT is {median_pt:,.0f}, so these momenta look like MeV; state "
            'unit = "MeV" or unit = "GeV" in a dataset config, jetjax.load, Jets.from_p4 or '
            "Jets.from_awkward"
        )


@np.errstate(all="ignore")
def check_momenta(p4: np.ndarray, mask: np.ndarray) -> None:
    """Reject momenta in another coordinate system, or with unmasked padding.

    The test is statistical over all jets, so rounding, smearing and massive subjets pass.

    Args:
        p4: shape (jet_count, padded_length, 4).
        mask: shape (jet_count, padded_length); false for padding.
    """
    momenta = p4[mask & np.isfinite(p4).all(axis=-1)].astype(float)
    if not len(momenta):
        return
    is_constant = (momenta == momenta[:, :1]).all(axis=1)
    if is_constant.any():
        value = momenta[is_constant.argmax(), 0]
        raise InputError(
            f"p4 holds ({value:g}, {value:g}, {value:g}, {value:g}), which is no "
            "momentum and looks like padding; give a `mask`, or pad with zeros"
        )
    if (momenta[:, 3] == 0).all():
        _check_coordinate_order(momenta)
    else:  # negative padding must not dominate the statistics
        _check_coordinate_order(momenta[~(momenta <= 0).all(axis=1)])
    check_not_negative(momenta[:, 3], "energy")


def _check_coordinate_order(momenta: np.ndarray) -> None:
    """Raise if another order of the 4 components fits the mass shell better than px, py, pz, E."""
    if not len(momenta):
        return
    a, b, c, d = momenta.T
    residual = _compute_shell_residual(d, np.sqrt(a**2 + b**2 + c**2))
    is_spacelike = (residual < -0.1).mean() > 0.5
    alternatives = {
        "(pT, eta, phi, E)": _compute_shell_residual(d, _compute_momentum(a, b, c)),
        "(eta, phi, pT, E)": _compute_shell_residual(d, _compute_momentum(c, a, b)),
        "(E, px, py, pz)": _compute_shell_residual(a, np.sqrt(b**2 + c**2 + d**2)),
        "(E, pT, eta, phi)": _compute_shell_residual(a, _compute_momentum(b, c, d)),
    }
    for order, alternative in alternatives.items():
        is_physical = (alternative > -0.01).mean() > 0.9
        median = np.median(abs(alternative))
        fits_better = len(momenta) >= 3 and median < np.median(abs(residual)) / 2 - 1e-5
        if is_physical and median < 0.1 and (is_spacelike or fits_better):
            raise InputError(f"these momenta look like {order}; {_ORDER_HINT}")
    if is_spacelike:
        raise InputError(
            f"most constituents have E < |p|, as in (pT, eta, phi, mass); {_ORDER_HINT}"
        )


def _compute_momentum(pt: np.ndarray, eta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """Return |p|, or infinity where `pt` or `phi` is out of range."""
    return np.where((pt > 0) & (abs(phi) < 3 * np.pi), pt * np.cosh(eta), np.inf)


def _compute_shell_residual(energy: np.ndarray, momentum: np.ndarray) -> np.ndarray:
    """Return 1 - |p| / E: 0 if massless, up to 1 if massive, and negative if unphysical."""
    return np.where(energy > 0, 1 - momentum / energy, -np.inf)
