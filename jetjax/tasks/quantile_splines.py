"""Quantile regression with B-splines in one or two variables."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float

from jetjax.metrics.bootstrap import effective_sample_size

SPLINE_DEGREE = 2
_MIN_JETS_PER_COEFFICIENT = 25  # on the smaller side of the cut, for a finer grid to be tried
_MAX_INTERVALS = 64
_TAIL_FRACTION = 0.001  # a spline is constant in each tail of a variable
_RPROP_ITERATIONS = 100


class Spline(msgspec.Struct, frozen=True):
    """A quadratic tensor-product B-spline.

    Attributes:
        axes: the indices of the variables that it depends on.
        edges: the breakpoints along each of them. It is constant beyond the outer ones.
        coefficients: one per basis function, in row-major order.
    """

    axes: tuple[int, ...]
    edges: tuple[tuple[float, ...], ...]
    coefficients: tuple[float, ...]

    def __call__(self, variables: Float[Array, "jets variables"]) -> Float[Array, "jets"]:
        first_basis, *other_bases = (
            _evaluate_basis(variables[:, axis], edges)
            for axis, edges in zip(self.axes, self.edges, strict=True)
        )
        grid = np.reshape(self.coefficients, (first_basis.shape[1], -1)).astype(first_basis.dtype)
        contracted = jnp.matmul(first_basis, grid, precision="highest")
        return reduce(jnp.multiply, other_bases, contracted).sum(1)


def _evaluate_basis(
    values: Float[Array, "jets"], edges: Sequence[float]
) -> Float[Array, "jets functions"]:
    """Evaluate every basis function by the Cox-de Boor recursion."""
    knots = np.pad(np.array(edges, values.dtype), SPLINE_DEGREE, mode="edge")[None]
    values = jnp.clip(values, edges[0], edges[-1])[:, None]
    bounds = np.where(knots < edges[-1], knots, np.inf)  # the last interval includes its end
    basis = ((values >= bounds[:, :-1]) & (values < bounds[:, 1:])).astype(values.dtype)
    for degree in range(1, SPLINE_DEGREE + 1):
        spans = knots[:, degree:] - knots[:, :-degree]
        left_terms = basis * (values - knots[:, :-degree]) / np.where(spans > 0, spans, 1)
        basis = left_terms[:, :-1] + (basis - left_terms)[:, 1:]
    return basis


class QuantileData(NamedTuple):
    """The input of a quantile regression.

    Attributes:
        values: the dependent variable, shape (jet_count,).
        variables: the independent variables, shape (jet_count, variable_count).
        weights: shape (jet_count,). They may be negative.
    """

    values: np.ndarray
    variables: np.ndarray
    weights: np.ndarray

    def select_rows(self, rows: Any) -> QuantileData:
        return QuantileData(*(array[rows] for array in self))


def find_threshold(values: np.ndarray, weights: np.ndarray, fraction: float) -> float:
    """Return the threshold, midway between two values, with `fraction` of the weight above it."""
    order = np.argsort(-values, kind="stable")
    fraction_above = np.maximum.accumulate(weights[order].cumsum()) / weights.sum()
    index = min(int(abs(fraction_above - fraction).argmin()), len(order) - 2)
    return float(values[order[index : index + 2]].mean(dtype=float))


def fit_quantile(data: QuantileData, fraction: float) -> tuple[Spline, ...]:
    """Fit splines whose sum has `fraction` of the weight above it, at every point.

    For two variables, a two-dimensional spline is fitted first, and then a one-dimensional spline
    in each variable to the residuals.
    """
    stages = [(0,)] if data.variables.shape[1] == 1 else [(0, 1), (0,), (1,)]
    splines = []
    for axes in stages:
        edges = _select_edges(data, fraction, axes)
        design = _build_design_matrix(data.variables[:, axes], edges)
        coefficients = _fit_coefficients(design, data, fraction)
        splines.append(Spline(axes, edges, tuple(coefficients.tolist())))
        data = data._replace(values=data.values - design @ coefficients)
    return tuple(splines)


def _select_edges(data: QuantileData, fraction: float, axes: tuple[int, ...]) -> tuple[tuple, ...]:
    """Select the grid by two-fold cross-validation, doubling the intervals of one axis at a time.

    The spline then resolves a tagger's mass peak, and does not fit noise elsewhere.
    """
    tail_size = effective_sample_size(data.weights) * min(fraction, 1 - fraction)
    max_coefficients = tail_size / _MIN_JETS_PER_COEFFICIENT
    variables = data.variables[:, axes]
    folds = slice(0, None, 2), slice(1, None, 2)

    def compute_grid_edges(grid: tuple[int, ...]) -> tuple[tuple, ...]:
        return tuple(map(_compute_edges, variables.T, grid, strict=True))

    def compute_pinball_loss(grid: tuple[int, ...]) -> float:
        design = _build_design_matrix(variables, compute_grid_edges(grid))
        loss = 0.0
        for train, test in (folds, folds[::-1]):
            coefficients = _fit_coefficients(design[train], data.select_rows(train), fraction)
            residuals = data.values[test] - design[test] @ coefficients
            loss += data.weights[test] @ (residuals * ((residuals > 0) - fraction))
        return loss

    def list_refinements(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
        doubled = ((*grid[:n], 2 * grid[n], *grid[n + 1 :]) for n in range(len(grid)))
        return [
            refined
            for refined in doubled
            if max(refined) <= _MAX_INTERVALS and _count_coefficients(refined) <= max_coefficients
        ]

    grid = (1,) * len(axes)
    history = [(compute_pinball_loss(grid), grid)]
    while candidates := list_refinements(history[-1][1]):
        history.append(min((compute_pinball_loss(grid), grid) for grid in candidates))
    return compute_grid_edges(min(history)[1])


def _count_coefficients(interval_counts: Sequence[int]) -> int:
    return prod(count + SPLINE_DEGREE for count in interval_counts)


def _compute_edges(values: np.ndarray, interval_count: int) -> tuple[float, ...]:
    """Return the edges of intervals with approximately equal jet counts."""
    levels = np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, interval_count + 1)
    edges = np.unique(np.quantile(values, levels).astype(np.float32))
    if len(edges) == 1:
        edges = np.array([values.min(), values.max()], np.float32)
    return tuple(edges.tolist())


def _build_design_matrix(variables: np.ndarray, edges: Sequence[Sequence[float]]) -> Any:
    """Return the sparse matrix of basis function values, shape (jet_count, coefficient_count)."""
    from scipy.interpolate import NdBSpline  # slow to import

    lower, upper = np.transpose([(x[0], x[-1]) for x in edges])
    clipped = np.clip(np.ascontiguousarray(variables), lower, upper)
    knots = tuple(np.pad(x, SPLINE_DEGREE, "edge") for x in edges)
    design = NdBSpline.design_matrix(clipped, knots, SPLINE_DEGREE)
    design.resize(len(variables), _count_coefficients([len(x) - 1 for x in edges]))
    return design


def _fit_coefficients(design: Any, data: QuantileData, fraction: float) -> np.ndarray:
    """Solve for `fraction` of the weight under each basis function to lie above the spline.

    The pinball loss is not smooth, and with negative weights it is not convex. The optimizer is
    therefore Rprop: each coefficient has its own step size, which shrinks after an overshoot.
    """
    values, _, weights = data
    coefficient_count = design.shape[1]
    transposed = design.T.tocsr()
    coefficients = np.full(coefficient_count, find_threshold(values, weights, fraction))
    step_sizes = np.full(coefficient_count, np.ptp(np.quantile(values, (0.1, 0.9))) / 20)
    previous_direction = np.zeros(coefficient_count)
    for _ in range(_RPROP_ITERATIONS):
        direction = np.sign(transposed @ (weights * ((values > design @ coefficients) - fraction)))
        agreement = direction * previous_direction
        step_sizes *= np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1)
        coefficients = coefficients + direction * step_sizes
        previous_direction = direction
    return coefficients
