"""The sums of many graphs over a block of jets, with each part that they share computed once.

Vectors are small and many. They lie in one array, and are computed one dependency level at a time,
by one product per matrix. So the program grows with the number of matrices, and not of graphs.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce

import jax.numpy as jnp
import numpy as np
from jax import checkpoint, lax
from jaxtyping import Array, Float

from jetjax._kernels.angle_matrices import compute_squared_angles
from jetjax._kernels.elimination import (
    DIAMOND,
    EDGE,
    Branch,
    Link,
    Matrix,
    Vector,
    get_subproducts,
    transpose_matrix,
)
from jetjax._kernels.points import Points
from jetjax.kinematics import angle_power

Angles = Float[Array, "jets length length"]


def compute_graph_sums(
    graphs: Sequence[Vector], beta: Array, points: Points
) -> Float[Array, "jets graphs"]:
    """Return each graph's sum, with `points.pt` for z, and theta = dR^beta."""
    sums = _SharedTerms(points.pt, angle_power(compute_squared_angles(points), beta))
    for level in _group_by_depth(tuple(graphs)):
        sums.add_level(level)
    return sums.compute_weighted_vectors(graphs).sum(axis=2)


def multiply_rows(values: Array, rows: Sequence[Sequence[int]]) -> Array:
    """Return the product of each list of `rows`, along axis 1. Row 0 must hold ones."""
    table = np.zeros((max(1, *map(len, rows)), len(rows)), np.int32)
    for column, factors in enumerate(rows):
        table[: len(factors), column] = factors
    return reduce(jnp.multiply, (values[:, x] for x in table))


class _SharedTerms:
    def __init__(self, z: Float[Array, "jets length"], theta: Angles) -> None:
        self._z = z
        self._links = {EDGE: theta}
        self._branches = jnp.ones_like(z)[:, None]  # (jets, rows, length)
        self._rows: dict[Branch, int] = {}

    def add_level(self, level: dict[Matrix, list[Branch]]) -> None:
        branches = [branch for group in level.values() for branch in group]
        ends = np.cumsum([len(group) for group in level.values()])[:-1]
        vectors = jnp.split(
            self.compute_weighted_vectors([x.vector for x in branches]), ends, axis=1
        )
        products = [
            jnp.einsum("nvj,nij->nvi", x, self._compute_matrix(matrix), precision="highest")
            for matrix, x in zip(level, vectors, strict=True)
        ]
        self._rows |= {x: row for row, x in enumerate(branches, start=self._branches.shape[1])}
        self._branches = jnp.concatenate([self._branches, *products], axis=1)

    def compute_weighted_vectors(
        self, vectors: Sequence[Vector]
    ) -> Float[Array, "jets vectors length"]:
        """Return each of `vectors` times z."""
        rows = [[self._rows[branch] for branch in vector] for vector in vectors]
        return self._z[:, None] * multiply_rows(self._branches, rows)

    def _compute_matrix(self, matrix: Matrix) -> Angles:
        return reduce(jnp.multiply, map(self._compute_link, matrix))

    def _compute_link(self, link: Link) -> Angles:
        if (transposed := transpose_matrix((link,))[0]) < link:
            return self._compute_link(transposed).mT
        if link not in self._links and link == DIAMOND:
            self._links[link] = _compute_diamond(self._z, self._links[EDGE])
        elif link not in self._links:
            left, right = self._compute_matrix(link.left), self._compute_matrix(link.right)
            self._links[link] = jnp.matmul(
                left * self.compute_weighted_vectors([link.vector]), right, precision="highest"
            )
        return self._links[link]


def _compute_diamond(z: Float[Array, "jets length"], theta: Angles) -> Angles:
    """Compute `DIAMOND` one row at a time, which takes O(n^4) time but O(n^2) memory."""

    @checkpoint
    def compute_row(to_first: Float[Array, "jets length"]) -> Float[Array, "jets length"]:
        to_both = theta * (z * to_first)[:, None]
        return (jnp.matmul(to_both, theta, precision="highest") * to_both).sum(axis=2)

    return lax.map(compute_row, theta.swapaxes(0, 1)).swapaxes(0, 1)


@cache
def _group_by_depth(graphs: tuple[Vector, ...]) -> list[dict[Matrix, list[Branch]]]:
    """Group all branches by matrix, in levels that depend only on earlier levels."""
    depths: dict[Branch, int] = {}

    def compute_depth(product: tuple) -> int:
        return max(map(compute_factor_depth, product), default=0)

    def compute_factor_depth(factor: Branch | Link) -> int:
        depth = max(map(compute_depth, get_subproducts(factor)))
        return depths.setdefault(factor, depth + 1) if isinstance(factor, Branch) else depth

    levels: list[dict] = [defaultdict(list) for _ in range(max(map(compute_depth, graphs)))]
    for branch, depth in depths.items():
        levels[depth - 1][branch.matrix].append(branch)
    return levels
