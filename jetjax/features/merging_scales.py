"""The distances of the last merges of a clustering, with gradients."""

from functools import partial

from jaxtyping import Array, Float

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax.data.jets import Jets
from jetjax.errors import check_minimum
from jetjax.features.branches import find_targets, gather_rows, link_merges, sum_branches
from jetjax.features.clustering import (
    Algorithm,
    Scheme,
    Tree,
    compute_scale,
    find_subjet_ranks,
    get_definition_type,
    resolve_algorithm,
    resolve_tree,
    sum_by_group,
)


def merging_scales(
    jets: Jets,
    n: int = 4,
    algorithm: Algorithm = "kt",
    scheme: Scheme = "e",
    normalize: bool = False,
    *,
    tree: Tree | None = None,
) -> Float[Array, "*batch n"]:
    """Compute d_12, d_23 and so on: d_k,k+1 is the distance of the merge that left k clusters.

    For "durham" these are FastJet's `exclusive_dmerge`, and with `normalize` its
    `exclusive_ymerge`. For "kt", their roots are the splitting scales of a jet. Gradients flow
    through the momenta, with the tree held fixed.

    Args:
        jets: jets or whole events, of any batch shape.
        n: the number of scales.
        algorithm, scheme: as for `cluster`, which defines the distance.
        normalize: divide each pT by the scalar sum of pT or, for an e+e- algorithm, each energy by
            the total energy. That gives y_12, y_23 and so on.
        tree: the result of `cluster(jets, algorithm, scheme)`, to avoid clustering again.

    Returns:
        The distances in GeV^2p, of shape (..., n); 0 where a jet has k or fewer constituents.

    >>> event = Jets.from_p4([[40.0, 0, 0, 40], [-40.0, 0, 0, 40], [0, 20.0, 0, 20]])
    >>> round(float(merging_scales(event, 2, "durham", normalize=True)[1]), 3)
    0.08
    """
    check_minimum("n", n, 1)
    tree = resolve_tree(jets, tree, algorithm, scheme)
    return _compute_scales(jets, tree, n, *resolve_algorithm(algorithm), scheme, normalize)


@cached_jit("n", "power", "is_spherical", "scheme", "normalize")
def _compute_scales(
    jets: Jets,
    tree: Tree,
    n: int,
    power: float,
    is_spherical: bool,
    scheme: Scheme,
    normalize: bool,
) -> Array:
    p4 = jets.cleaned().p4
    scale = compute_scale(p4, is_spherical)
    target = find_targets(tree, n + 1)
    sum_subjets = partial(sum_by_group, group=find_subjet_ranks(tree, n + 1), group_count=n + 1)
    if scheme == "wta":  # a cluster has its leader's direction
        leaders = sum_by_group(p4, tree.rank, n + 1)
        momenta = gather_rows(leaders, target), leaders
        sums = sum_branches(sum_subjets(scale[..., None]), target, link_merges(target))
        harder, softer = (x[..., 0] for x in sums)
    else:
        momenta = sum_branches(sum_subjets(p4), target, link_merges(target))
        harder, softer = (compute_scale(x, is_spherical) for x in momenta)
    scale_of_pair = softer if power > 0 else harder
    if normalize:
        scale_of_pair = kinematics.safe_divide(scale_of_pair, scale.sum(axis=-1, keepdims=True))
    is_defined = (target >= 0) & ~(scale_of_pair <= 0)
    weight = kinematics.where_defined(is_defined, lambda x: x ** (2 * power), scale_of_pair)
    definition = get_definition_type(is_spherical)
    return (weight * definition.compute_angle(*map(definition.compute_direction, momenta)))[..., 1:]
