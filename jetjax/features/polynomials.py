"""Energy flow polynomials (Komiske, Metodiev and Thaler, arXiv:1712.07124)."""

from functools import cache, partial
from importlib.resources import files

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jetjax._compile import cached_jit
from jetjax._kernels.angle_matrices import map_angle_blocks
from jetjax._kernels.batch_axes import restore_batch_axes
from jetjax._kernels.blocks import MAX_PAIRWISE_LENGTH, compute_extents, validate_padded_length
from jetjax._kernels.elimination import eliminate_vertices
from jetjax._kernels.graph_sums import compute_graph_sums, multiply_rows
from jetjax.data.jets import Jets
from jetjax.errors import InputError
from jetjax.features.pt_fractions import compute_pt_fractions

Edges = tuple[tuple[int, int], ...]

_MAX_DEGREE = 7
_MAX_CUBIC_DEGREE = 5  # above it, the time grows as the fourth power of the padded length
_MAX_QUARTIC_PADDED_LENGTH = 512


@cached_jit("degree", "connected")
def efps(
    jets: Jets, degree: int = 4, beta: ArrayLike = 1.0, connected: bool = False
) -> Float[Array, "*batch graphs"]:
    """The energy flow polynomials of all multigraphs with up to `degree` edges.

        EFP = sum over a constituent for each vertex of (prod_vertices z) (prod_edges dR^beta)

    z_i is pT_i / sum_j pT_j, and dR is in rapidity and azimuth: EnergyFlow's hadronic measure.

    Args:
        jets: jets of any batch shape. Above degree 5, the maximum padded length is 512.
        degree: from 1 to 7. Degrees 4, 5, 6 and 7 have 36, 102, 314 and 1,000 graphs.
        beta: the angular exponent.
        connected: omit the disconnected graphs, which are products of the others and come last.

    Returns:
        Values with shape (*batch, graphs), in the order of EnergyFlow's `EFPSet`. The first is
        always 1, or 0 for an empty jet.

    >>> jets = Jets.from_ptetaphim([100.0, 100.0], [0.2, -0.2], [0.0, 0.0])
    >>> [round(x, 4) for x in efps(jets, degree=2).tolist()]
    [1.0, 0.2, 0.08, 0.04, 0.04]
    """
    graphs, products = _load_graphs(degree)
    is_cubic = degree <= _MAX_CUBIC_DEGREE
    max_length = MAX_PAIRWISE_LENGTH if is_cubic else _MAX_QUARTIC_PADDED_LENGTH
    validate_padded_length(jets.slots, f"EFPs of degree {degree}", max_length)
    points, mask = compute_pt_fractions(jets)
    formulas = [_derive_formula(edges) for edges in graphs.values()]
    compute_sums = partial(compute_graph_sums, formulas, jnp.asarray(beta, points.pt.dtype))
    # Each bucket length is compiled separately, so a large program uses only the long buckets.
    values = map_angle_blocks(
        compute_sums, points, compute_extents(mask), min_length=0 if is_cubic else 128
    )
    if products and not connected:
        factor_indices = [
            [list(graphs).index(name) for name in components] for components in products
        ]
        values = jnp.concatenate([values, multiply_rows(values, factor_indices)], axis=1)
    return restore_batch_axes(values, jets.batch_shape)


def efp_names(degree: int = 4, connected: bool = False) -> list[str]:
    """The name of each value of `efps`.

    Args:
        degree, connected: as for `efps`.

    Returns:
        Names made of each connected component's vertex count, edge count and EnergyFlow index.

    >>> efp_names(2)
    ['efp_1_0_0', 'efp_2_1_0', 'efp_2_2_0', 'efp_3_2_0', 'efp_2_1_0_x_2_1_0']
    """
    graphs, products = _load_graphs(degree)
    names = list(graphs)
    if not connected:
        names += ["_x_".join(components) for components in products]
    return [f"efp_{name}" for name in names]


def efp_graphs(degree: int = 4) -> dict[str, Edges]:
    """The connected graphs of `efps`.

    Args:
        degree: the maximum number of edges.

    Returns:
        The edges of each graph, as pairs of vertices, by name.

    >>> efp_graphs(3)["efp_3_3_1"]
    ((0, 1), (0, 2), (1, 2))
    """
    return {f"efp_{name}": edges for name, edges in _load_graphs(degree)[0].items()}


_derive_formula = cache(eliminate_vertices)


@cache
def _load_graphs(degree: int) -> tuple[dict[str, Edges], list[list[str]]]:
    """Return the connected graphs, and the components of each disconnected graph."""
    if not 1 <= degree <= _MAX_DEGREE:
        raise InputError(f"`degree` must be from 1 to {_MAX_DEGREE}, got {degree}")
    graphs, products = dict[str, Edges](), []
    for line in files(__package__).joinpath("efp_graphs.txt").read_text().splitlines():
        names, is_connected, edges = line.partition(":")
        if line[0] == "#" or sum(int(name.split("_")[1]) for name in names.split()) > degree:
            continue
        if is_connected:
            graphs[names] = tuple((int(edge[0]), int(edge[1])) for edge in edges.split())
        else:
            products.append(names.split())
    return graphs, products
