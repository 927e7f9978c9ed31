"""NanoAOD's link tables, which associate jets with candidates, and the completeness of those jets.

CMSSW's producers omit the link of any candidate that the file does not store, and leave no marker.
A PFNano `AK4JetsOnly` file, for example, links each FatJet only to candidates of AK4 jets.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol, Self

import numpy as np

from jetjax import kinematics
from jetjax.data.coordinates import compute_p4
from jetjax.errors import InputError

PF_COLLECTIONS = ("PFCands", "PFCand")
GENERATOR_COLLECTIONS = ("GenCands", "GenPartCand")
COORDINATES = ("pt", "eta", "phi", "mass")

_RADII = {"FatJet": 0.8, "Jet": 0.4, "GenJet": 0.4}
_CANDIDATE_INDEX_BRANCH = re.compile(
    r"(\w+?)(?:To)?(?:PFCands?|GenPartCand|Cands)_(?:p[fF]Cands?|genPartCand|cand)Idx"
)
_JET_ALIASES = {"GenFatJet": "GenJetAK8"}  # from a link table's prefix to the jet collection

# Tolerances for NanoAOD's reduced precision: 6 mantissa bits for `rawFactor`, 8 to 10 for pT and
# mass, and 12 for angles. In PFNano, complete jets match within 0.003 in pT and 0.0002 in m / pT.
_PT_TOLERANCE = 0.01
_MASS_RATIO_RTOL = 4e-3
_MASS_RATIO_ATOL = 5e-4
# Above these fractions of truncated jets, the candidates were selected for another collection. The
# remaining jets are then a biased sample, and the momentum test cannot prove them complete.
_MAX_TRUNCATED_FRACTION_BY_COUNT = 0.5
_MAX_TRUNCATED_FRACTION_BY_MOMENTUM = 0.1


class Table(Protocol):
    """A collection in a batch of events. Each field is read on demand, as a flat array."""

    @property
    def fields(self) -> list[str]: ...

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> np.ndarray: ...

    def read_counts(self, name: str) -> np.ndarray:
        """Return the number of values of the field `name` in each event."""


TableOpener = Callable[[str], Table]  # takes a collection name, such as "FatJet"


class LinkTable(NamedTuple):
    """The names of a link table, its two index fields, and the collections that they index."""

    name: str
    jets: str
    jet_index: str
    candidates: str
    candidate_index: str

    @property
    def radius(self) -> float | None:
        return _RADII.get(self.jets, parse_radius(self.jets))

    @property
    def detector(self) -> str:
        return "none" if self.candidates in GENERATOR_COLLECTIONS else "external"


class LinkedJets(NamedTuple):
    """The jets of a batch of events, with their linked candidates.

    Attributes:
        link_rows, candidate_rows: indices into `links` and `candidates`, grouped by jet.
        sizes: the number of linked candidates of each jet.
    """

    table: LinkTable
    jets: Table
    links: Table
    candidates: Table
    link_rows: np.ndarray
    candidate_rows: np.ndarray
    sizes: np.ndarray

    def select_jets(self, is_selected: np.ndarray) -> Self:
        """Remove the links of the jets that are not selected, so that their size is 0."""
        if is_selected.all():
            return self
        is_retained = np.repeat(is_selected, self.sizes)
        return self._replace(
            link_rows=self.link_rows[is_retained],
            candidate_rows=self.candidate_rows[is_retained],
            sizes=np.where(is_selected, self.sizes, 0),
        )

    def read_candidates(self, name: str) -> np.ndarray:
        """Return the candidates' field `name`, with one value per link."""
        return self.candidates[name][self.candidate_rows]


def sum_segments(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Sum consecutive segments of `values`, whose lengths are `sizes`. An empty one gives 0."""
    sums = np.zeros((len(sizes), *values.shape[1:]), values.dtype)
    is_nonempty = sizes > 0
    sums[is_nonempty] = np.add.reduceat(values, (sizes.cumsum() - sizes)[is_nonempty])
    return sums


def parse_radius(collection: str) -> float | None:
    """Return the jet radius in a collection name: 0.8 for JetPUPPIAK8."""
    match = re.search(r"AK(\d{1,2})(?!\d)", collection)
    return int(match[1]) / 10 if match else None


def find_link_tables(branches: Collection[str]) -> dict[str, LinkTable]:
    """Return the link tables among these branch names, by the name of their jet collection."""
    tables = {}
    for match in filter(None, map(_CANDIDATE_INDEX_BRANCH.fullmatch, branches)):
        if match[0].startswith("n") and match[0][1:] in branches:
            continue  # a counter branch; uproot writes one per ragged branch
        name, candidate_index = match[0].rsplit("_", 1)
        jets = _JET_ALIASES.get(match[1], match[1])
        jet_index = "genJetIdx" if f"{name}_genJetIdx" in branches else "jetIdx"
        for candidates in GENERATOR_COLLECTIONS if jets.startswith("Gen") else PF_COLLECTIONS:
            required = f"{candidates}_pt", f"{jets}_pt", f"{name}_{jet_index}"
            if all(branch in branches for branch in required):
                tables[jets] = LinkTable(name, jets, jet_index, candidates, candidate_index)
    return tables


def resolve_index(
    links: Table, index_field: str, target: Table, target_field: str = "pt"
) -> tuple[np.ndarray, np.ndarray]:
    """Convert the links' per-event indices to rows of `target`.

    Returns:
        The rows, and whether each index is at or beyond the length of `target` in its event.
    """
    link_counts, counts = links.read_counts(index_field), target.read_counts(target_field)
    index = links[index_field]
    rows = np.repeat(counts.cumsum() - counts, link_counts) + index
    return rows, index >= np.repeat(counts, link_counts)


def validate_index_range(
    is_out_of_range: np.ndarray, link_counts: np.ndarray, names: tuple[str, str], first_entry: int
) -> None:
    """Raise `InputError` at the first link out of range, given (table, target) `names`."""
    if is_out_of_range.any():
        event_index = np.searchsorted(link_counts.cumsum(), is_out_of_range.argmax(), "right")
        raise InputError(
            f"the event at entry {first_entry + event_index}: {names[0]} has an index out of "
            f"range for {names[1]}; was that collection filtered without updating the links?"
        )


def link_jets(open_table: TableOpener, table: LinkTable, first_entry: int = 0) -> LinkedJets:
    """Resolve the links of a batch of events, without testing the jets for completeness."""
    links, jets, candidates = map(open_table, (table.name, table.jets, table.candidates))
    link_counts = links.read_counts(table.jet_index)
    jet_rows, is_out_of_range = resolve_index(links, table.jet_index, jets)
    validate_index_range(is_out_of_range, link_counts, (table.name, table.jets), first_entry)
    candidate_rows, is_out_of_range = resolve_index(links, table.candidate_index, candidates)
    validate_index_range(is_out_of_range, link_counts, (table.name, table.candidates), first_entry)
    link_rows = np.argsort(jet_rows, kind="stable")
    # CMSSW writes no negative index, but a skim may use one for a removed jet or candidate.
    jet_index, candidate_index = links[table.jet_index], links[table.candidate_index]
    if min(jet_index.min(initial=0), candidate_index.min(initial=0)) < 0:
        truncated_rows = jet_rows[(candidate_index < 0) & (jet_index >= 0)]
        is_valid = (jet_index >= 0) & ~np.isin(jet_rows, truncated_rows)
        link_rows, jet_rows = link_rows[is_valid[link_rows]], jet_rows[is_valid]
    sizes = np.bincount(jet_rows, minlength=jets.read_counts("pt").sum())
    return LinkedJets(table, jets, links, candidates, link_rows, candidate_rows[link_rows], sizes)


def needs_puppi_weights(batches: Iterable[LinkedJets]) -> bool:
    """Return True unless the unweighted candidates reproduce the jets' raw pT better.

    Branch names do not determine this: Run 2's `Jet` is clustered without PUPPI weights, and some
    files store momenta that are already weighted. The first of `batches` with a weight below 1
    decides.
    """
    for linked in batches:
        if "puppiWeight" not in linked.candidates:
            return False
        if "rawFactor" not in linked.jets:
            return "CHS" not in linked.table.jets
        if "nConstituents" in linked.jets:  # a truncated jet favours the larger, unweighted sum
            linked = linked.select_jets(_has_stored_count(linked))
        pt, phi, weights = map(linked.read_candidates, ("pt", "phi", "puppiWeight"))
        raw_pt = linked.jets["pt"] * (1 - linked.jets["rawFactor"])
        is_affected = sum_segments(1 - weights, linked.sizes) > 0
        if is_affected.any():
            vectors = pt * np.exp(1j * phi)
            unweighted_error, weighted_error = (
                np.median(abs(abs(sum_segments(x, linked.sizes)) / raw_pt - 1)[is_affected])
                for x in (vectors, vectors * weights)
            )
            return not unweighted_error < min(weighted_error, _PT_TOLERANCE)
    return True


def find_complete_jets(linked: LinkedJets, apply_puppi: bool) -> np.ndarray:
    """Return the mask of the jets whose candidates are all stored.

    `nConstituents` decides where the file has it. Otherwise the summed candidates must reproduce
    the jet's raw pT, and its m / pT, which is far more sensitive to soft wide-angle candidates.
    """
    jets = linked.jets
    if "nConstituents" in jets:
        return _has_stored_count(linked)
    p4 = compute_p4({name: linked.read_candidates(name) for name in COORDINATES})
    with np.errstate(invalid="ignore", divide="ignore"):
        if apply_puppi:
            p4 *= linked.read_candidates("puppiWeight")[:, None]
        total = sum_segments(p4, linked.sizes)
        pt = kinematics.pt(total)
        is_complete = np.ones(len(pt), bool)
        if "mass" in jets:  # energy corrections cancel in this ratio
            stored_ratio = jets["mass"].clip(min=0) / jets["pt"]
            ratio = kinematics.mass(total) / pt
            is_complete &= np.isclose(ratio, stored_ratio, _MASS_RATIO_RTOL, _MASS_RATIO_ATOL)
        if "rawFactor" in jets or "mass" not in jets:
            raw_factor = jets["rawFactor"] if "rawFactor" in jets else 0  # noqa: SIM401
            is_complete &= abs(pt / jets["pt"] + raw_factor - 1) < _PT_TOLERANCE
    # A non-finite candidate is an error, which `Sample` reports with its location.
    return is_complete | ~np.isfinite(total).all(axis=1)


def validate_truncated_count(
    table: LinkTable, has_stored_count: bool, truncated_count: int, linked_count: int, hint: str
) -> None:
    """Raise `InputError` if too many of the `linked_count` jets with links are truncated.

    Args:
        has_stored_count: whether the jets have the field `nConstituents`.
        hint: the end of the message, which says how to select another jet collection.
    """
    if has_stored_count:
        max_fraction = _MAX_TRUNCATED_FRACTION_BY_COUNT
        reason = f"their number of links differs from {table.jets}_nConstituents"
    else:
        max_fraction = _MAX_TRUNCATED_FRACTION_BY_MOMENTUM
        reason = (
            f"there is no {table.jets}_nConstituents, and their candidates do not sum to the "
            "stored raw pT and mass"
        )
    if truncated_count > max_fraction * linked_count:
        raise InputError(
            f"{truncated_count} of {linked_count} {table.jets} jets are incomplete: {reason}. "
            f"{table.candidates} probably holds only the candidates of another jet collection, as "
            f"in PFNano's AK4JetsOnly files; {hint}"
        )


def _has_stored_count(linked: LinkedJets) -> np.ndarray:
    stored_counts = linked.jets["nConstituents"]
    return linked.sizes.astype(stored_counts.dtype) == stored_counts  # CMSSW's uint8 wraps at 256
