"""Dispatch of a file of jets or events to its reader, and selection of classes."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from jetjax.data import classes
from jetjax.data.columns import format_names
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io.formats import detect_format
from jetjax.io.remote import Location, Url, fetch_file
from jetjax.io.sources import EventSource, ReadOptions, Source
from jetjax.io.tables import npz, npz_jets


@contextmanager
def open_source(location: Location, options: ReadOptions, truth: bool = False) -> Iterator[Source]:
    """Open a file of any format. With `truth`, events include the particles for jet matching."""
    with fetch_file(location) as path, prefix_errors(location):
        file_format = detect_format(path)
        with _OPENERS[file_format](path, options, truth) as source:
            if isinstance(location, Url) and file_format == "root":
                source = _read_batches_eagerly(source)
            yield source


def _read_batches_eagerly(source: Source) -> Source:
    """Read each batch in this process, since a worker cannot reopen a temporary copy."""
    if not isinstance(source, EventSource):
        return source
    return source._replace(batches=(partial(copy.copy, read()) for read in source.batches))


# Each opener imports its reader lazily: the libraries are slow to import, and a node that only
# trains may lack them.


@contextmanager
def _open_npz(path: Path, options: ReadOptions, _: bool) -> Iterator[Source]:
    with npz.open_table(path) as table:
        if not options.columns:
            yield npz_jets.create_source(table, options)
            return
        from jetjax.io.tables import table_source

        options.reject_options("tree", layout="npz")
        yield table_source.create_source(table, options)


@contextmanager
def _open_npy(path: Path, options: ReadOptions, _: bool) -> Iterator[Source]:
    from jetjax.io.tables import table_source

    options.reject_options("tree", layout="npy")
    yield table_source.create_source(npz.NpyTable(path), options)


@contextmanager
def _open_hdf5(path: Path, options: ReadOptions, _: bool) -> Iterator[Source]:
    from jetjax.io.tables import hdf5, table_source

    with hdf5.open_table(path, options.tree) as table:
        yield table_source.create_source(table, options)


@contextmanager
def _open_parquet(path: Path, options: ReadOptions, _: bool) -> Iterator[Source]:
    from jetjax.io.tables import parquet, table_source

    with parquet.open_table(path) as table:
        yield table_source.create_source(table, options)


@contextmanager
def _open_root(path: Path, options: ReadOptions, truth: bool) -> Iterator[Source]:
    from jetjax.io.events import root_events
    from jetjax.io.tables import root

    with root.open_tree(path, options.tree) as tree:
        yield root_events.make_source(path, tree, options, truth)


@contextmanager
def _open_text(path: Path, options: ReadOptions, truth: bool) -> Iterator[Source]:
    from jetjax.io import text
    from jetjax.io.events import lhe
    from jetjax.io.tables import csv, table_source

    first_chunk = text.read_first_chunk(path)
    if "HepMC::" in first_chunk:
        from jetjax.io.events import hepmc

        if hepmc.is_hepmc(path):
            yield hepmc.make_source(path, options, truth)
            return
    if lhe.is_lhe(path):
        raise InputError("holds Les Houches events, which need a shower: jetjax generate --lhe")
    if "\0" in first_chunk:
        raise InputError("is in no format that jetjax knows; if it is text, save it as UTF-8")
    header = csv.find_header(path)
    if header is None:
        raise InputError("is not HepMC2, HepMC3, ROOT, Parquet, HDF5, NumPy, or CSV with data rows")
    yield table_source.create_source(csv.CsvTable(path, header), options)


_OPENERS = {
    "npz": _open_npz,
    "npy": _open_npy,
    "hdf5": _open_hdf5,
    "parquet": _open_parquet,
    "root": _open_root,
    "text": _open_text,
}


def read_jets(location: Location, options: ReadOptions) -> tuple[Sample, Counter[str]]:
    """Read a file's jets, of all classes, into memory. Also count its events and omitted jets."""
    with open_source(location, options) as source:
        if isinstance(source, EventSource):
            message = "holds events, not jets; pass it through `jetjax convert` first"
            if source.metadata["layout"] == "Delphes":
                message += ", or name its own jets as `jets`"
            raise InputError(message)
        chunks = list(source.chunks)
        counts = sum((chunk.counts for chunk in chunks), Counter[str]())
        if not any(len(chunk.sample) for chunk in chunks) and not counts["events"]:
            raise InputError("holds no jets")
        sample = Sample.concatenate([chunk.sample for chunk in chunks])
    return sample.replace(
        name=str(location), origin={"file": location.name, "read": source.metadata}
    ), counts


def choose_classes(sample: Sample, options: ReadOptions) -> Sample:
    """Relabel the sample by `options.signal` and `options.background`. It may become empty."""
    if not classes.parse_class_names(options.signal) and not classes.parse_class_names(
        options.background
    ):
        return sample
    if not sample.classes:
        raise InputError("names no classes to choose a signal or a background from")
    return sample.relabelled(
        *classes.group_signal_and_background(sample.classes, options.signal, options.background)
    )


def check_classes(samples: list[Sample], options: ReadOptions) -> None:
    """Reject a signal or background class of which no sample has a jet."""
    present = [(x.classes, np.unique(x.class_numbers)) for x in samples if x.classes]
    if not present:
        return
    for choice in (
        *classes.parse_class_names(options.signal),
        *classes.parse_class_names(options.background),
    ):
        if not any(
            classes.get_selection_mask(names, choice)[indices].any() for names, indices in present
        ):
            available = sorted({names[index] for names, indices in present for index in indices})
            raise InputError(
                f"{' + '.join(x.name for x in samples[:3])}: no jet is of class {choice}; "
                f"found {format_names(available)}"
            )


def apply_radius(sample: Sample, radius: float | None) -> Sample:
    """Return the sample with the given `radius`, or raise if it has a different one."""
    if radius is None:
        return sample
    if sample.radius not in (None, radius):
        raise InputError(f"these jets have radius {sample.radius}, not {radius}")
    return sample.replace(radius=radius)
