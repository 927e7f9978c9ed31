"""ROOT files: tree selection, branch reading, and a tree as a table."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import uproot

from jetjax.errors import InputError
from jetjax.io.events import baskets
from jetjax.io.formats import wrap_decode_errors
from jetjax.io.tables.nested_types import FieldPath, extract_leaf, iterate_leaves
from jetjax.io.tables.table_columns import Arrays, Shape, split_rows

_DEFAULT_TREE_NAMES = ("Delphes", "Events", "events", "tree")


@contextmanager
def open_tree(path: Path, name: str | None = None) -> Iterator[Any]:
    """Open the TTree or RNTuple `name`; by default, one with a default name or the only one."""
    with ExitStack() as stack:
        with wrap_decode_errors("ROOT"):
            # uproot would parse a colon in a path as an object name or a URL, so it gets a file.
            raw = stack.enter_context(path.open("rb"))
            file = stack.enter_context(uproot.open(raw, array_cache=None))
            keys = file.keys(cycle=False, filter_classname=["TTree", "*RNTuple"])
            tree = file[_select_tree_name(list(dict.fromkeys(keys)), name)]
        yield tree


def _select_tree_name(names: list[str], requested: str | None) -> str:
    for name in [requested] if requested else _DEFAULT_TREE_NAMES:
        if name in names:
            return name
    if not requested and len(names) == 1:
        return names[0]
    missing = f"no tree {requested!r}" if requested else "no one tree to read; name it with `tree`"
    raise InputError(f"has {missing} (it has {', '.join(names) or 'none'})")


def get_children(parent: Any) -> dict[str, Any]:
    """Return the direct branches or fields by name. Of duplicate names, the first is used."""
    branches: dict[str, Any] = {}
    for branch in parent.branches if hasattr(parent, "branches") else parent.fields:
        branches.setdefault(branch.name, branch)
    return branches


def split_entries(tree: Any, branch: Any, min_entries: int) -> Iterator[range]:
    """Split the entries into ranges of `min_entries` or more, at basket or cluster boundaries."""
    if hasattr(branch, "entry_offsets"):
        offsets = branch.entry_offsets
    else:
        offsets = [cluster.num_first_entry for cluster in tree.cluster_summaries]
    boundaries = [0]
    for offset in offsets:
        if offset - boundaries[-1] >= min_entries:
            boundaries.append(int(offset))
    return (range(*x) for x in pairwise(dict.fromkeys([*boundaries, tree.num_entries])))


def read_branch(branch: Any, entries: range) -> Any:
    """Read these entries as an Awkward array."""
    with wrap_decode_errors("ROOT"):
        return branch.array(entry_start=entries.start, entry_stop=entries.stop)


def read_flat(branch: Any, entries: range) -> np.ndarray:
    """Read the concatenated values of these entries."""
    with wrap_decode_errors("ROOT"):
        if baskets.is_plain(branch):
            return baskets.read_values(branch, entries)
    return ak.to_numpy(ak.ravel(read_branch(branch, entries)))


def read_sizes(branch: Any, entries: range) -> np.ndarray:
    """Read the number of values in each of these entries."""
    if baskets.is_plain(branch):
        return read_flat(branch.count_branch, entries).astype(int)
    return ak.to_numpy(ak.num(read_branch(branch, entries)))


class RootTable:
    """A TTree or RNTuple as a table. Branches that uproot cannot interpret are omitted."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._leaves: dict[str, tuple[Any, FieldPath]] = {}
        self.format = f"ROOT tree {tree.name}"
        self.shapes: dict[str, Shape] = {}
        self.pickled_names: list[str] = []
        for branch_name, branch in _iterate_data_branches(tree):
            with suppress(Exception):  # uproot may raise any exception for an unsupported class
                array_type = branch.array(entry_start=0, entry_stop=0).type.content
                for path, shape in iterate_leaves(array_type):
                    name = ".".join([branch_name, *path])
                    self.shapes.setdefault(name, (tree.num_entries, *shape))
                    self._leaves.setdefault(name, (branch, path))

    def iterate_chunks(self, names: list[str]) -> Iterator[Arrays]:
        leaves = {name: self._leaves[name] for name in names}
        branches = {id(branch): branch for branch, _ in leaves.values()}
        deepest_branch, _ = leaves[max(names, key=lambda name: len(self.shapes[name]))]
        min_entries = next(split_rows([self.shapes[name] for name in names]), slice(1)).stop
        for entries in split_entries(self._tree, deepest_branch, min_entries):
            arrays = {key: read_branch(branch, entries) for key, branch in branches.items()}
            yield {name: extract_leaf(arrays[id(x)], path) for name, (x, path) in leaves.items()}


def _iterate_data_branches(parent: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the branches without sub-branches, each with its parent's name as a prefix."""
    for name, branch in get_children(parent).items():
        full_name = name if name.startswith(prefix) else prefix + name
        if getattr(branch, "branches", None):
            yield from _iterate_data_branches(branch, full_name.removesuffix(".") + ".")
        else:
            yield full_name, branch
