"""A sum over a graph's vertices, as a formula in which they are summed out one at a time.

Each vertex runs over a jet's particles with the weight z, and each edge is a factor theta of its
two ends. A product is a sorted tuple of factors, so equal parts of different graphs are equal here
too, and can be computed once.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

type Vector = tuple[Branch, ...]  # a function of one particle
type Matrix = tuple[Link, ...]  # of two


class Branch(NamedTuple):
    """sum_j matrix_ij z_j vector_j"""

    matrix: Matrix
    vector: Vector


class Link(NamedTuple):
    """sum_k left_ik z_k vector_k right_kj; or else `EDGE` or `DIAMOND`, by its `edge_count`."""

    left: Matrix = ()
    vector: Vector = ()
    right: Matrix = ()
    edge_count: int = 0


EDGE = Link(edge_count=1)
# sum_kl z_k z_l theta_kl theta_ik theta_il theta_jk theta_jl. Up to 7 edges, summing out two
# vertices of a 4-clique always gives this.
DIAMOND = Link(edge_count=5)


def transpose_matrix(matrix: Matrix) -> Matrix:
    factors = (
        x._replace(left=transpose_matrix(x.right), right=transpose_matrix(x.left)) for x in matrix
    )
    return _make_product(factors)


def get_subproducts(factor: Branch | Link) -> tuple[tuple, ...]:
    """Return the products that `factor` consists of."""
    return factor[:3]


def _count_edges(product: tuple) -> int:
    return sum(
        getattr(x, "edge_count", 0) + sum(map(_count_edges, get_subproducts(x))) for x in product
    )


class _Graph:
    """A partly eliminated graph: a vector per vertex, and a matrix per pair of neighbors."""

    def __init__(self, edges: Sequence[tuple[int, int]]) -> None:
        self.vectors: dict[int, Vector] = dict.fromkeys(chain([0], *edges), ())
        self.matrices: dict[int, dict[int, Matrix]] = {vertex: {} for vertex in self.vectors}
        for first, second in edges:
            self.add_link(first, second, EDGE)

    def add_link(self, first: int, second: int, link: Link) -> None:
        matrix = _make_product([*self.matrices[first].get(second, ()), link])
        self.matrices[first][second], self.matrices[second][first] = (
            matrix,
            transpose_matrix(matrix),
        )

    def remove_vertex(self, vertex: int) -> None:
        for neighbor in self.matrices.pop(vertex):
            del self.matrices[neighbor][vertex]
        del self.vectors[vertex]

    def compute_cost(self, vertex: int) -> tuple:
        """Few neighbors make a sum cheap, and few edges make it likely to be shared."""
        products = sorted([self.vectors[vertex], *self.matrices[vertex].values()], key=repr)
        return len(self.matrices[vertex]), sum(map(_count_edges, products)), repr(products)

    def sum_out(self, vertex: int) -> None:
        vector, neighbors = self.vectors[vertex], self.matrices[vertex]
        if len(neighbors) == 1:
            ((other, matrix),) = neighbors.items()
            branch = Branch(transpose_matrix(matrix), vector)
            self.vectors[other] = _make_product([*self.vectors[other], branch])
        elif len(neighbors) == 2:
            (first, left), (second, right) = neighbors.items()
            self.add_link(first, second, Link(transpose_matrix(left), vector, right))
        else:
            partner = min(neighbors, key=self.compute_cost)
            first, second = neighbors.keys() - {partner}
            self.add_link(first, second, DIAMOND)
            self.remove_vertex(partner)
        self.remove_vertex(vertex)


def eliminate_vertices(edges: Sequence[tuple[int, int]]) -> Vector:
    """Return the vector whose z-weighted sum is that of a connected graph of up to 7 edges."""
    graph = _Graph(edges)
    while len(graph.vectors) > 1:
        graph.sum_out(min(graph.vectors, key=graph.compute_cost))
    (vector,) = graph.vectors.values()
    return vector


def _make_product(factors: Iterable) -> tuple:
    return tuple(sorted(factors))
