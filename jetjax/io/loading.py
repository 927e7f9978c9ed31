"""`load`: jets from stores, and from files of any supported format."""

import glob
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from joblib import cpu_count

from jetjax._runtime.files import MANIFEST, PathLike, read_toml
from jetjax._runtime.progress import log, show_progress
from jetjax._runtime.threads import map_in_threads
from jetjax._runtime.urls import format_source
from jetjax.data.classes import Choice, ClassNames
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io import labels, store
from jetjax.io.counts import explain_empty_store
from jetjax.io.jet_files import apply_radius, check_classes, choose_classes, read_jets
from jetjax.io.remote import (
    Location,
    Url,
    download_file,
    expand_url_glob,
    fetch_file,
    parse_location,
)
from jetjax.io.sources import UNSTORED, ReadOptions, format_source_metadata, merge_source_metadata

type Source = PathLike | Sample
type Data = Source | Sequence[Source]


class _DatasetConfig(ReadOptions, frozen=True, kw_only=True):
    """A TOML file that lists files of jets, relative to its own directory, and how to read them."""

    files: tuple[str, ...] | str


def load(
    data: Data,
    *,
    radius: float | None = None,
    signal: Choice = (),
    background: Choice = (),
    tree: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    unit: str | None = None,
    padding: float | None = None,
    rows: Literal["jets"] | None = None,
    jets: str | None = None,
    weight: str | int | None = None,
    keep: str | Sequence[str] | None = None,
    classes: Sequence[str] | Mapping[int, str] | None = None,
    collections: Mapping[str, Mapping[str, str]] | None = None,
    offsets: Mapping[str, str] | None = None,
    counts: Mapping[str, str] | None = None,
    group_by: str | Sequence[str] | None = None,
) -> Sample:
    """Load jets as one sample.

    Files are read into memory. A store's constituents stay on disk until they are needed.

    Args:
        data: a store, a file, a glob or a TOML dataset config, as a path or a URL; a `Sample`; or
            a list of these.
        radius: the jet radius, for data that does not state it.
        signal, background: classes by name or number, such as "Tbqq" or "161-187", for data that
            has several. If only one of the two is given, all remaining classes form the other.
        tree: the tree to read in a ROOT file that has several, or the group in an HDF5 file.
        columns: the table's column or expression for each field, such as
            `{"pt": "c_pt", "eta": "c_eta", "phi": "c_phi", "label": "is_top"}`.
        unit: the unit of the files' momenta: GeV, MeV or TeV, in any letter case. A stated unit is
            always trusted. The default is GeV, and rejects momenta that look like MeV.
        padding: the pT, or the px and py, of a table's padding, if that is not 0.
        rows: "jets", for a table whose jets are so wide that they are mistaken for whole events.
        jets: the jet collection to read from a NanoAOD or Delphes file, such as "FatJet".
        weight: the name or index of the weight, for a file that has several.
        keep: patterns for the extra columns to keep, such as "FatJet_tau*"; all by default.
        classes: the names of a table's labels 0, 1, and so on, or the name of each label code.
        collections, offsets, counts, group_by: as in a dataset config.

    Returns:
        The jets of all sources, in order, with momenta in GeV.
    """
    options = build_read_options(
        radius=radius,
        signal=signal,
        background=background,
        tree=tree,
        columns=columns,
        unit=unit,
        padding=padding,
        rows=rows,
        jets=jets,
        weight=weight,
        keep=keep,
        classes=classes,
        collections=collections,
        offsets=offsets,
        counts=counts,
        group_by=group_by,
    )
    return Sample.concatenate(load_sources(data, options))


def ensure_list(value: Any) -> list[Any]:
    """Return a sequence as a list, and wrap a string or any other value in one."""
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def build_read_options(**options: Any) -> ReadOptions:
    """Validate keywords as `ReadOptions`. None selects an option's default."""
    builtins = {key: np.asarray(x).tolist() for key, x in options.items() if x is not None}
    try:
        return msgspec.convert(builtins, ReadOptions)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from error


def expand_source(source: PathLike, options: ReadOptions) -> list[tuple[Location, ReadOptions]]:
    """Expand a path, URL, glob or dataset config to files or stores, each with its options."""
    location = parse_location(source)
    is_file = isinstance(location, Url) or location.is_file()
    if location.suffix.lower() != ".toml" or not is_file:
        return [(match, options) for match in _expand_pattern(source, Path())]
    with fetch_file(location) as path:
        config = msgspec.structs.asdict(read_toml(path, _DatasetConfig, name=location))
    patterns = ensure_list(config.pop("files"))
    with prefix_errors(location):
        if not patterns:
            raise InputError("lists no files")
        if None not in (config["radius"], options.radius) and config["radius"] != options.radius:
            raise InputError(f"these jets have radius {config['radius']}, not {options.radius}")
        options = build_read_options(**config | msgspec.to_builtins(options))
        return [(match, options) for x in patterns for match in _expand_pattern(x, location.parent)]


def _expand_pattern(pattern: PathLike, directory: Location) -> Sequence[Location]:
    """Return the matches of a path, URL or glob, which may be relative to `directory`."""
    location = parse_location(pattern)
    if isinstance(location, Url):
        return expand_url_glob(location)
    if isinstance(directory, Url):
        return expand_url_glob(directory / os.fspath(pattern))
    return _expand_glob(location, directory)


def _expand_glob(pattern: Path, directory: Path) -> list[Path]:
    if (directory / pattern).exists() or glob.escape(str(pattern)) == str(pattern):
        return [directory / pattern]
    # An existing directory is matched literally, even if its name contains glob characters.
    prefix = next(parent for parent in pattern.parents if (directory / parent).is_dir())
    root = directory / prefix
    matches = glob.glob(str(pattern.relative_to(prefix)), root_dir=root, recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"{pattern}: no file matches")
    return [root / name for name in sorted(matches)]


def load_sources(data: Data, options: ReadOptions) -> list[Sample]:
    """Load one sample for each source in `data`."""
    sources = ensure_list(data)
    if not sources:
        raise InputError("no data was given")
    for source in sources:
        if not isinstance(source, str | os.PathLike | Sample):
            raise InputError(
                f"data must be a path or a Sample, not {type(source).__name__}; make one with "
                "Sample(jets), from Jets.from_p4 or Jets.from_awkward"
            )
    groups: list[Any] = [
        [(x, options)] if isinstance(x, Sample) else expand_source(x, options) for x in sources
    ]
    jobs = [job for group in groups for job in group]
    check_unique_sources(jobs)
    samples = iter(apply_class_options(_run_jobs(jobs), [job_options for _, job_options in jobs]))
    return [
        _concatenate_files(list(islice(samples, len(group))), source)
        for group, source in zip(groups, sources, strict=True)
    ]


def check_unique_sources(jobs: Sequence[tuple[Location | Sample, ReadOptions]]) -> None:
    """Reject a source that is given twice with the same options."""
    counts = Counter(
        (source if isinstance(source, Sample) else source.resolve(), repr(options))
        for source, options in jobs
    )
    for (source, _), count in counts.items():
        if count > 1:
            raise InputError(f"{source}: is given {count} times")


def _run_jobs(jobs: list[tuple[Location | Sample, ReadOptions]]) -> list[Sample]:
    """Load the sources in threads, and log the totals of events and omitted jets."""
    samples = []
    totals = Counter[str]()
    with show_progress("Reading" if len(jobs) > 1 else None, len(jobs)) as bar:
        for sample, counts in map_in_threads(lambda x: _load_source(*x), jobs, min(4, cpu_count())):
            samples.append(sample)
            totals.update(counts)
            bar.advance(1)
    if totals["events"]:
        metadata = format_source_metadata(_merge_metadata(samples))
        log.info("Reading the jets of %d events (%s)", totals["events"], metadata)
    if totals[UNSTORED]:
        log.warning("Leaving out %d jets without stored constituents", totals[UNSTORED])
    return samples


def _load_source(source: Location | Sample, options: ReadOptions) -> tuple[Sample, Counter[str]]:
    counts = Counter[str]()
    sample = source if isinstance(source, Sample) else _read_if_store(source)
    if sample is None:
        assert not isinstance(source, Sample)
        sample, counts = read_jets(source, options)
    else:
        with prefix_errors(sample.name):
            options.reject_options(
                "jets", "weight", "keep", "classes", layout="a store or a sample"
            )
    with prefix_errors(sample.name):
        return apply_radius(sample, options.radius), counts


def _read_if_store(location: Location) -> Sample | None:
    """Return the store at `location`, or None if it is a file. A remote store is read whole."""
    if isinstance(location, Path):
        return _read_store(location, location) if location.is_dir() else None
    if location.suffix[1:2].isalpha():  # a file name extension
        return None
    with tempfile.TemporaryDirectory(prefix="jetjax-") as directory:
        try:
            download_file(location / MANIFEST, Path(directory, MANIFEST))
            shard_names = store.read_manifest(Path(directory)).shards
        except InputError:  # reading `location` as a file reports any failure of the server
            return None
        for name in shard_names:
            download_file(location / name, Path(directory, Path(name).name))
        with prefix_errors(location):
            return _read_store(Path(directory), location).in_memory().replace(name=str(location))


def _read_store(directory: Path, name: Location) -> Sample:
    sample = store.read_store(directory)
    if not len(sample):
        reason = explain_empty_store(store.read_manifest(directory).counts)
        log.warning("%s: is empty, because %s", name, reason)
    return sample


def apply_class_options(samples: list[Sample], sample_options: list[ReadOptions]) -> list[Sample]:
    """Align numeric labels across the samples, then select each one's signal and background."""
    numeric_classes = labels.merge_numeric_classes(
        [x.classes for x in samples if x.labels is not None]
    )
    samples = [labels.apply_numeric_classes(sample, numeric_classes) for sample in samples]
    pairs = list(zip(samples, sample_options, strict=True))
    for options in {id(x): x for x in sample_options}.values():
        check_classes([sample for sample, x in pairs if x is options], options)
    selected = []
    for sample, options in pairs:
        with prefix_errors(sample.name):
            selected.append(choose_classes(sample, options))
    if omitted_count := sum(map(len, samples)) - sum(map(len, selected)):
        log.warning("Leaving out %d jets of other classes", omitted_count)
    return selected


def _merge_metadata(samples: list[Sample]) -> dict[str, str]:
    return merge_source_metadata(sample.origin.get("read", {}) for sample in samples)


def _concatenate_files(samples: list[Sample], source: Source) -> Sample:
    """Concatenate the files of one glob or dataset config."""
    if len(samples) == 1:
        return samples[0]
    assert not isinstance(source, Sample)
    joined = Sample.concatenate(samples)
    if all(len(sample.classes) == 1 for sample in samples):
        # The files are one input, and their alphabetical order must not select the signal.
        joined = joined.replace(classes=ClassNames.infer(joined.classes))
    return joined.replace(name=format_source(source), origin={"read": _merge_metadata(samples)})
