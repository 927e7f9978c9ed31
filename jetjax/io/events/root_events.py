"""Dispatch of a ROOT tree to the Delphes, NanoAOD or table reader."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jetjax.data.nanoaod.links import PF_COLLECTIONS
from jetjax.errors import InputError
from jetjax.io.events import delphes, nanoaod
from jetjax.io.sources import ReadOptions, Source
from jetjax.io.tables import root, table_source

_EDM4HEP_BRANCHES = ("EventHeader", "ReconstructedParticles", "MCParticles")


def make_source(path: Path, tree: Any, options: ReadOptions, truth: bool = False) -> Source:
    """Detect the layout of `tree` and return its reader's source."""
    names = root.get_children(tree).keys()
    is_nanoaod = "luminosityBlock" in names and "part_px" not in names
    is_edm4hep = tree.name == "events" and not names.isdisjoint(_EDM4HEP_BRANCHES)
    # NanoAOD's branch names do not imply one row per event: per-jet ntuples often retain them.
    has_event_rows = is_edm4hep or tree.name == "Delphes"
    if options.columns or not (has_event_rows or is_nanoaod):
        return table_source.create_source(root.RootTable(tree), options, has_event_rows)
    if is_edm4hep:
        raise InputError(
            "contains EDM4hep events, which have no built-in reader; map the particle columns in "
            'a TOML dataset config, as in px = "ReconstructedParticles.momentum.x"'
        )
    if not tree.num_entries:
        raise InputError("contains no events")
    if options.rows == "events" and not options.jets:
        options = replace(options, rows=None)
        if is_nanoaod and not options.particles:  # the default would be the stored jets
            collections = (x for x in PF_COLLECTIONS if f"{x}_pt" in names)
            options = replace(options, particles=next(collections, None))
    reader = nanoaod if is_nanoaod else delphes
    return reader.make_source(path, tree, options, truth)
