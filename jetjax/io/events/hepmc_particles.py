"""Vectorized parser of the particle and vertex lines of HepMC events.

pyhepmc builds one object per line, which dominates the conversion time. It also stops silently at
a malformed line, and accepts the valid prefix of a malformed number.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jetjax.errors import InputError


class Tokens:
    """Text split at whitespace. A line is identified by the index of its first token."""

    def __init__(self, content: bytes) -> None:
        characters = np.frombuffer(content, np.uint8)
        in_token = characters > ord(" ")
        is_start = np.concatenate([in_token[:1], in_token[1:] > in_token[:-1], [True]])
        offsets = np.flatnonzero(is_start)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
        self._content = content
        self._offsets = offsets
        self._tokens = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
        self._lines = np.flatnonzero(characters[offsets[:-1] - 1] == ord("\n"))
        self._tags = characters[offsets[self._lines]]
        self._token_counts = np.diff(self._lines, append=len(self._tokens))
        is_letter = (self._tags >= ord("A")) & (self._tags <= ord("Z"))
        self._reject_lines(~is_letter & (self._tags != ord("#")))

    def find_lines(self, tag: str, min_token_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the lines that start with the letter `tag`, and their token counts."""
        has_tag = self._tags == ord(tag)
        self._reject_lines(has_tag & (self._token_counts < min_token_count))
        return self._lines[has_tag], self._token_counts[has_tag]

    def get_strings(self, indices: np.ndarray) -> pa.Array:
        return pc.ascii_rtrim_whitespace(self._tokens.take(indices.ravel()))

    def parse_integers(self, indices: np.ndarray) -> np.ndarray:
        return _parse_numbers(self.get_strings(indices), pa.int32()).astype(int)

    def parse_four_vectors(self, indices: np.ndarray) -> np.ndarray:
        """Parse the four consecutive numbers that start at each index."""
        strings = self.get_strings(indices[:, None] + np.arange(4))
        return _parse_numbers(strings, pa.float64()).reshape(-1, 4)

    def _reject_lines(self, is_malformed: np.ndarray) -> None:
        if is_malformed.any():
            start = self._offsets[self._lines[is_malformed.argmax()]]
            line = self._content[start : start + 120].partition(b"\n")[0].decode(errors="replace")
            raise InputError(f"has a malformed line: {line!r}")


def _parse_numbers(strings: pa.Array, dtype: pa.DataType) -> np.ndarray:
    try:
        return strings.cast(dtype).to_numpy()
    except pa.ArrowInvalid as error:
        raise InputError(f"has a malformed number: {str(error)[:120]}") from error


class EventGraph(NamedTuple):
    """The particles and vertices of a batch of events. Vertex i < event_count is event i's origin.

    Attributes:
        momentum_token: the token index of each particle's px.
        production_vertex: the vertex index where each particle starts.
        end_vertex: the vertex index where each particle ends, or -1.
        position: (vertex_count, 4) coordinates (x, y, z, t), which are 0 where unspecified.
    """

    event: np.ndarray
    pdg_id: np.ndarray
    status: np.ndarray
    momentum_token: np.ndarray
    production_vertex: np.ndarray
    end_vertex: np.ndarray
    position: np.ndarray

    def has_copy(self) -> np.ndarray:
        """Return the mask of the particles that have a daughter with the same PDG id."""
        end_keys = (self.end_vertex << 32) + self.pdg_id
        return np.isin(end_keys, (self.production_vertex << 32) + self.pdg_id)

    def get_production_positions(self, rows: np.ndarray) -> np.ndarray:
        """Return (x, y, z) of the particles `rows`. An unspecified position is the parent's."""
        ancestor = np.arange(len(self.position))
        is_unspecified = (self.end_vertex >= 0) & ~self.position[self.end_vertex].any(axis=1)
        parents = np.flatnonzero(is_unspecified)[::-1]  # reversed, so that the first parent wins
        ancestor[self.end_vertex[parents]] = self.production_vertex[parents]
        for _ in range(len(ancestor).bit_length()):  # pointer jumping
            ancestor = ancestor[ancestor]
        return self.position[ancestor[self.production_vertex[rows]], :3]


def parse_hepmc2_graph(tokens: Tokens) -> EventGraph:
    """Parse HepMC2: a V line is followed by its orphan incoming particles, then the outgoing."""
    events, _ = tokens.find_lines("E", 13)
    vertices, _ = tokens.find_lines("V", 9)
    particles, _ = tokens.find_lines("P", 13)
    _validate_counts(tokens.parse_integers(events + 8), events, vertices, "vertices")
    orphan_counts = tokens.parse_integers(vertices + 7)
    outgoing_counts = tokens.parse_integers(vertices + 8)
    _validate_counts(orphan_counts + outgoing_counts, vertices, particles, "particles at a vertex")
    event = _find_enclosing_headers(events, particles)
    vertex = _find_enclosing_headers(vertices, particles)
    index_at_vertex = np.arange(len(particles)) - np.searchsorted(vertex, vertex)
    production_vertex = np.where(
        index_at_vertex < orphan_counts[vertex], event, len(events) + vertex
    )
    end_ids = tokens.parse_integers(particles + 11)
    end_vertex = _find_vertices(tokens, events, vertices, event, end_ids)
    position = np.concatenate([np.zeros((len(events), 4)), tokens.parse_four_vectors(vertices + 3)])
    pdg_id = tokens.parse_integers(particles + 2)
    status = tokens.parse_integers(particles + 8)
    return EventGraph(event, pdg_id, status, particles + 3, production_vertex, end_vertex, position)


def parse_hepmc3_graph(tokens: Tokens) -> EventGraph:
    """Parse HepMC3: a V line lists its incoming particles; a P line names a vertex or a parent."""
    events, event_token_counts = tokens.find_lines("E", 4)
    vertices, vertex_token_counts = tokens.find_lines("V", 4)
    particles, _ = tokens.find_lines("P", 10)
    particle_counts = tokens.parse_integers(events + 3)
    _validate_counts(particle_counts, events, particles, "particles")

    def find_particles(event: np.ndarray, particle_ids: np.ndarray) -> np.ndarray:
        is_invalid = (particle_ids < 1) | (particle_ids > particle_counts[event])
        if is_invalid.any():
            raise InputError(
                f"is malformed: it refers to particle {particle_ids[is_invalid][0]}, "
                "which does not exist"
            )
        return (np.cumsum(particle_counts) - particle_counts)[event] + particle_ids - 1

    event = _find_enclosing_headers(events, particles)
    origin_ids = tokens.parse_integers(particles + 2)  # > 0: a parent; < 0: a vertex; 0: neither
    id_lists = pc.split_pattern(pc.ascii_trim(tokens.get_strings(vertices + 3), "[]"), ",")
    is_listed = pc.not_equal(id_lists.flatten(), "")
    vertex = pc.list_parent_indices(id_lists).filter(is_listed).to_numpy()
    incoming_ids = _parse_numbers(id_lists.flatten().filter(is_listed), pa.int32())
    incoming = find_particles(_find_enclosing_headers(events, vertices)[vertex], incoming_ids)
    parents = find_particles(event[origin_ids > 0], origin_ids[origin_ids > 0])
    end_vertex = np.full(len(particles), -1)
    end_vertex[parents] = len(events) + len(vertices) + parents  # implicit vertices
    end_vertex[incoming] = len(events) + vertex
    production_vertex = _find_vertices(tokens, events, vertices, event, np.minimum(origin_ids, 0))
    production_vertex[origin_ids > 0] = end_vertex[parents]
    production_vertex[origin_ids == 0] = event[origin_ids == 0]

    position = np.zeros((len(events) + len(vertices) + len(particles), 4))
    token_counts = np.concatenate([event_token_counts, vertex_token_counts])
    positioned = np.flatnonzero(token_counts > 4)
    if (token_counts[positioned] != 9).any():
        raise InputError("is malformed: a position must be an @ followed by four numbers")
    positioned_lines = np.concatenate([events, vertices])[positioned]
    position[positioned] = tokens.parse_four_vectors(positioned_lines + 5)
    pdg_id = tokens.parse_integers(particles + 3)
    status = tokens.parse_integers(particles + 9)
    return EventGraph(event, pdg_id, status, particles + 4, production_vertex, end_vertex, position)


def _find_enclosing_headers(headers: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Return, for each of `lines`, the index of the last of `headers` before it, or -1."""
    return np.searchsorted(headers, lines) - 1


def _validate_counts(
    declared_counts: np.ndarray, headers: np.ndarray, lines: np.ndarray, noun: str
) -> None:
    """Raise unless each header is followed by its declared number of `lines`."""
    expected = np.append(0, declared_counts)  # no line may precede the first header
    actual = np.bincount(_find_enclosing_headers(headers, lines) + 1, minlength=len(expected))
    if (actual != expected).any():
        row = (actual != expected).argmax()
        raise InputError(
            f"is truncated or malformed: it has {actual[row]} {noun}, but declares {expected[row]}"
        )


def _find_vertices(
    tokens: Tokens, events: np.ndarray, vertices: np.ndarray, event: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    """Return the vertex index of each (event, vertex id) pair, or -1 for the id 0."""
    keys = (_find_enclosing_headers(events, vertices) << 32) + tokens.parse_integers(vertices + 1)
    indices = pc.index_in((event << 32) + ids, pa.array(keys)).fill_null(-1).to_numpy()
    is_missing = (indices < 0) & (ids != 0)
    if is_missing.any():
        raise InputError(
            f"is malformed: it refers to vertex {ids[is_missing][0]}, which does not exist"
        )
    return np.where(ids == 0, -1, len(events) + indices.astype(int))
