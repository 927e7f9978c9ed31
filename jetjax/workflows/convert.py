"""`convert`: write the jets of event files or jet files to a store."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from jetjax._runtime.files import PathLike
from jetjax._runtime.jobs import Job, Task, TaskResult, copy_to_store, make_store
from jetjax._runtime.progress import log, track_progress
from jetjax.data.classes import Choice, Names, get_selection_mask, parse_class_names
from jetjax.data.columns import format_names
from jetjax.data.particles import Events
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io import labels
from jetjax.io.jet_files import apply_radius, choose_classes, open_source
from jetjax.io.loading import build_read_options, ensure_list, expand_source
from jetjax.io.remote import Location, Url, fetch_file, identify_location
from jetjax.io.sources import EventSource, JetChunk, JetSource, ReadOptions, merge_source_metadata
from jetjax.kinematics import p4_from_ptetaphim
from jetjax.simulation.mitigation import Mitigation, parse_mitigation
from jetjax.simulation.selection import DEFAULT_SELECTION, Selection

# Stored jets are cut only on request.
_STORED_JET_SELECTION = Selection(radius=DEFAULT_SELECTION.radius, pt_min=0.0)
# Downloads are retained from inspection to conversion up to this total. Others are repeated.
MAX_RETAINED_BYTES = 2**32


class _InputFile(NamedTuple):
    """An input file and its metadata. `content` is "events", "stored jets" or "jets"."""

    path: Location
    options: ReadOptions
    content: str
    summary: dict[str, str]
    stored_jet_radius: float | None
    classes: Names


class _Reconstruction(NamedTuple):
    """The steps between reading events and clustering them."""

    detector: str
    seed: int
    mitigation: tuple[Mitigation, ...]


def convert(
    files: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    label: str | None = None,
    jets: str | None = None,
    particles: str | None = None,
    weight: str | int | None = None,
    keep: str | Sequence[str] | None = None,
    detector: str = "none",
    seed: int = 0,
    mitigation: str | Sequence[str] | None = None,
    signal: Choice = (),
    background: Choice = (),
    workers: int | None = None,
    scheduler: str | None = None,
    **cuts: Any,
) -> Path:
    """Write the jets of HepMC, Delphes or NanoAOD events that pass the cuts to a store.

    Events are clustered, unless `jets` names a stored collection or a NanoAOD file links its jets
    to its candidates. Jet files are copied unchanged, chunk by chunk, so that they can be streamed.

    Args:
        files: paths, URLs, glob patterns or TOML dataset configs.
        out: the store's directory. Repeating a call resumes it, or does nothing if it finished.
        label: the class name of the jets.
        jets, weight, keep, signal, background: as for `load`.
        particles: the collection to cluster, such as "Particle", "Tower" or "PFCands".
        detector, mitigation, workers, scheduler: as for `generate`; they apply when events are
            clustered.
        seed: the random seed of the detector.
        cuts: the fields of `Selection`. For clustering, `radius` defaults to 0.8 and `pt_min` to
            20 GeV.

    Returns:
        The path of the store.
    """
    DEFAULT_SELECTION.changed(**cuts)  # validates the cuts before any file is opened
    reconstruction = _Reconstruction(detector, seed, parse_mitigation(mitigation))
    cuts = {name: x for name, x in cuts.items() if x is not None and np.size(x)}
    options = build_read_options(
        radius=cuts.get("radius"),
        signal=signal,
        background=background,
        jets=jets,
        particles=particles,
        weight=weight,
        keep=keep,
    )
    locations = [x for pattern in ensure_list(files) for x in expand_source(pattern, options)]
    with ExitStack() as downloads:
        inputs = _inspect_files(locations, downloads)
        return _convert_files(inputs, Path(out), label, cuts, reconstruction, workers, scheduler)


def _convert_files(
    inputs: list[_InputFile],
    out: Path,
    label: str | None,
    cuts: dict[str, Any],
    reconstruction: _Reconstruction,
    workers: int | None,
    scheduler: str | None,
) -> Path:
    """Cluster the events of `inputs`, or copy their jets, into the store `out`."""
    selection = DEFAULT_SELECTION.changed(**cuts)
    detector, seed, mitigation = reconstruction
    distinct_options = {id(file.options): file.options for file in inputs}.values()
    origin: dict[str, Any] = {
        "label": label,
        "files": [identify_location(file.path) for file in track_progress(inputs, "Checksums")],
        "read": merge_source_metadata([file.summary for file in inputs]),
        # A stated "GeV" gives the same jets as the default, so the origins must be equal.
        "reading": [
            msgspec.structs.replace(x, unit=None) if x.unit == "GeV" else x
            for x in distinct_options
        ],
    }
    shared_classes = labels.merge_numeric_classes([file.classes for file in inputs if file.classes])
    _validate_requested_classes(inputs, shared_classes)
    first = inputs[0]
    if first.content == "events":
        from jetjax.simulation.reconstruction import validate_detector  # FastJet is slow to import

        validate_detector(detector, seed)
        _check_partial_events(inputs, selection.radius)
        origin |= {"cuts": selection, "detector": detector, "seed": seed}
        if mitigation:  # absent unless used, so that the origins of earlier releases remain equal
            origin["mitigation"] = mitigation
        tasks = (
            task
            for file in inputs
            for task in _make_clustering_tasks(file, selection, reconstruction, shared_classes)
        )
        job = Job("Events read", origin, tasks, None, ("fastjet", "pyhepmc", "uproot"))
        return make_store(job, out, workers, scheduler)
    has_cuts = bool(cuts.keys() - {"radius"})
    if detector != "none" or mitigation or (has_cuts and first.content == "jets"):
        unsupported = "detector" if detector != "none" else "`mitigation`" if mitigation else "cuts"
        layout = first.summary["layout"]
        message = f"{first.path}: is read as jets ({layout}), and so takes no {unsupported}"
        if first.options.columns:
            message += '; if each row is an event, set rows = "events" in its dataset config'
        raise InputError(message)
    stored_selection = None
    if has_cuts:
        stored_selection = _STORED_JET_SELECTION.changed(**cuts)
        origin["cuts"] = cuts
    results = (x for file in inputs for x in _read_jets(file, stored_selection, shared_classes))
    return copy_to_store(results, origin, ("uproot",), out)


def _inspect_files(
    files: list[tuple[Location, ReadOptions]], downloads: ExitStack
) -> list[_InputFile]:
    """Open every file before any task starts, so that an invalid one fails early.

    The local copies of remote files, up to `MAX_RETAINED_BYTES`, last until `downloads` closes.
    """
    if not files:
        raise InputError("`files` is empty")
    path, count = Counter(path.resolve() for path, _ in files).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}: is given {count} times")
    inputs: list[_InputFile] = []
    downloaded_bytes = 0
    for path, options in track_progress(files, "Opening"):
        with ExitStack() as download:
            local_path = download.enter_context(fetch_file(path))
            with open_source(path, options) as source:
                pass
            downloaded_bytes += local_path.stat().st_size if isinstance(path, Url) else 0
            if downloaded_bytes <= MAX_RETAINED_BYTES or len(files) == 1:
                downloads.push(download.pop_all())
        if isinstance(source, EventSource):
            content = "events"
            radius = source.stored_jet_radius
        else:
            content = "stored jets" if source.has_events else "jets"
            radius = None
        inputs.append(_InputFile(path, options, content, source.metadata, radius, source.classes))
        first = inputs[0]
        if content != first.content:
            raise InputError(f"{path}: is read as {content}, but {first.path} as {first.content}")
    return inputs


def _validate_requested_classes(inputs: list[_InputFile], shared_classes: Names | None) -> None:
    """Raise `InputError` if `signal` or `background` names a class that no file has."""
    class_lists = {shared_classes or file.classes for file in inputs if file.classes}
    first_file_by_options = {id(file.options): file for file in reversed(inputs)}
    for path, options, *_, classes in first_file_by_options.values():
        for name in (*parse_class_names(options.signal), *parse_class_names(options.background)):
            if not classes:
                raise InputError(f"{path}: has no classes to select from; use `match` and `label`")
            if not any(get_selection_mask(names, name).any() for names in class_lists):
                raise InputError(
                    f"{path}: no jet is of class {name}; available: {format_names(classes)}"
                )


def _check_partial_events(inputs: list[_InputFile], default_radius: float) -> None:
    """Reject a radius above that of the stored jets, if a file has only the particles of those."""
    partial_paths = []
    for file in inputs:
        if file.stored_jet_radius is None:
            continue
        partial_paths.append(file.path)
        radius = file.options.radius or default_radius
        if radius > file.stored_jet_radius:
            raise InputError(
                f"{file.path}: has only the particles of its stored jets of radius "
                f"{file.stored_jet_radius}, so jets of radius {radius} would be truncated; read "
                "the stored jets with `jets`, or reduce `radius`"
            )
    if partial_paths:
        log.warning(
            "%s: only the particles of stored jets are available, so a reclustered jet that "
            "extends beyond those is truncated",
            format_names([str(path) for path in partial_paths], max_count=3),
        )


def _make_clustering_tasks(
    file: _InputFile,
    selection: Selection,
    reconstruction: _Reconstruction,
    shared_classes: Names | None,
) -> Iterator[Task]:
    if file.options.radius is not None:  # a dataset config can set it
        selection = selection.changed(radius=file.options.radius)
    with open_source(file.path, file.options, _needs_truth(selection)) as source:
        assert isinstance(source, EventSource)
        arguments = source.fields, selection, reconstruction, shared_classes
        for read_events in source.batches:
            yield partial(_cluster_batch, file, read_events, *arguments)


def _needs_truth(selection: Selection | None) -> bool:
    return selection is not None and bool(selection.match or selection.veto)


def _cluster_batch(
    file: _InputFile,
    read_events: Callable[[], Events],
    fields: tuple[str, ...] | None,
    selection: Selection,
    reconstruction: _Reconstruction,
    shared_classes: Names | None,
) -> TaskResult:
    from jetjax.simulation.reconstruction import reconstruct_jets

    detector, seed, mitigation = reconstruction
    with prefix_errors(file.path):
        events = read_events()
        if detector != "none" and fields is not None and "pdg_id" not in fields:
            raise InputError(f"has no `pdg_id` column, which `detector={detector!r}` requires")
        required = {name for step in mitigation for name in step.FIELDS}
        if detector == "none" and fields is not None and (missing := required - set(fields)):
            names = " or ".join(sorted(missing))
            raise InputError(f"has no {names} columns, which this `mitigation` requires")
        event_labels = events.per_event.pop("label", None)
        sample, counts = reconstruct_jets(events, selection, detector, seed, mitigation)
        if fields is not None and detector == "none":  # a table does not record its detector
            sample = sample.in_memory(fields).replace(detectors=())
        if event_labels is not None:
            rows = sample.per_jet["entry"] - events.per_event["entry"][:1].sum()
            sample = sample.replace(labels=event_labels[rows], classes=file.classes)
        return _filter_classes(sample, counts, file.options, shared_classes, len(events))


def _read_jets(
    file: _InputFile, selection: Selection | None, shared_classes: Names | None
) -> Iterator[TaskResult]:
    with open_source(file.path, file.options, _needs_truth(selection)) as source:
        assert isinstance(source, JetSource)
        row_count = 0
        for chunk in source.chunks:
            row_count += len(chunk.sample) + chunk.counts["events"]
            sample = apply_radius(chunk.sample, file.options.radius)
            if selection is not None:
                sample = sample[_select_stored_jets(chunk, sample.radius, selection)]
            yield _filter_classes(sample, chunk.counts, file.options, shared_classes, len(sample))
        if not row_count:
            raise InputError("contains no jets")


def _select_stored_jets(chunk: JetChunk, radius: float | None, selection: Selection) -> np.ndarray:
    """Return the rows that pass `selection`, in file order. Add the others to `chunk.counts`."""
    from jetjax.simulation.jet_finding import apply_cuts, count_unmatchable_events

    if radius is None and _needs_truth(selection) and not selection.match_radius:
        raise InputError("does not state the jet radius, which matching requires; pass `radius`")
    assert chunk.event is not None
    columns = chunk.sample.columns()
    p4 = p4_from_ptetaphim(
        *(columns[f"jet_{x}"].astype(float) for x in ("pt", "eta", "phi", "mass"))
    )
    hard_rows = np.flatnonzero(columns["jet_pt"] >= selection.pt_min)
    rows, removed_counts = apply_cuts(
        p4[hard_rows], chunk.event[hard_rows], chunk.truth, selection.changed(radius=radius)
    )
    chunk.counts.update(removed_counts, pt_min=len(p4) - len(hard_rows))
    chunk.counts.update(count_unmatchable_events(chunk.truth, chunk.counts["events"], selection))
    return np.sort(hard_rows[rows])


def _filter_classes(
    sample: Sample,
    counts: Counter[str],
    options: ReadOptions,
    shared_classes: Names | None,
    work: int,
) -> TaskResult:
    """Select the requested classes, and count the other jets. `work` advances the progress bar."""
    selected = choose_classes(labels.apply_numeric_classes(sample, shared_classes), options)
    if len(selected) < len(sample):
        counts["class"] = len(sample) - len(selected)
    return TaskResult(selected, counts, work)
