"""Building a store from many tasks: in parallel, in task order, and resumably."""

import functools
import logging
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from jetjax._runtime.files import (
    check_output_is_new,
    find_mismatch,
    get_staging_directory,
    get_versions,
    read_json,
    replace_atomically,
    write_json,
)
from jetjax._runtime.locks import DirectoryLock, lock_directory
from jetjax._runtime.progress import log, show_progress, track_progress
from jetjax._runtime.workers import map_on_workers
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum
from jetjax.io import store
from jetjax.io.counts import HOLES, explain_empty_store, format_counts
from jetjax.io.sources import format_source_metadata

_ORIGIN_FILE = "origin.json"


class TaskResult(NamedTuple):
    """The result of a task.

    Attributes:
        counts: the numbers of events read, of jets that each cut removed, and so on.
        work: the number of progress-bar steps that the task completed.
    """

    sample: Sample
    counts: Counter[str]
    work: int


Task = Callable[[], TaskResult]


class Job(NamedTuple):
    """Deterministic tasks: each gives the same result whenever and wherever it runs.

    Attributes:
        title: the description of the progress bar.
        origin: everything that determines the jets.
        work: the sum of the results' `work`, if it is known.
        packages: the packages whose versions the store records.
        max_jets: stop after this many jets.
    """

    title: str
    origin: dict[str, Any]
    tasks: Iterable[Task]
    work: int | None
    packages: tuple[str, ...]
    max_jets: int | None = None


class _TaskRecord(msgspec.Struct):
    """Written after a task's shard, to mark the task as complete."""

    radius: float | None
    counts: dict[str, int]
    work: int


def make_store(
    job: Job, out: Path, workers: int | None = None, scheduler: str | None = None
) -> Path:
    """Run or resume `job`, and write its store at `out`. Invalid input leaves no files."""
    if workers is not None:
        check_minimum("workers", workers, 1)

    def produce_results(lock: DirectoryLock) -> Iterator[TaskResult]:
        _run_tasks(job, lock, workers, scheduler)
        for path, record in track_progress(
            _read_task_records(lock.directory).items(), "Writing the store"
        ):
            sample = store.read_shard(path).replace(radius=record.radius)
            yield TaskResult(sample, Counter(record.counts), record.work)

    return _build_store(produce_results, job.origin, job.packages, out)


def copy_to_store(
    results: Iterable[TaskResult], origin: dict[str, Any], packages: tuple[str, ...], out: Path
) -> Path:
    """Like `make_store`, for jets that are only read: saving each task would double the work."""

    def produce_results(_: DirectoryLock) -> Iterator[TaskResult]:
        with show_progress("Jets read", None) as bar:
            for result in results:
                yield result
                bar.advance(result.work)

    return _build_store(produce_results, origin, packages, out)


def _build_store(
    produce_results: Callable[[DirectoryLock], Iterator[TaskResult]],
    origin: dict[str, Any],
    packages: tuple[str, ...],
    out: Path,
) -> Path:
    """Write a store. `produce_results` may save resumable work in the directory of its lock."""
    staging_directory = get_staging_directory(out)
    if store.is_store(out):
        _check_same_origin(out, store.read_manifest(out).origin, origin)
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a kill after the rename
        log.info("%s holds these jets already; nothing to do", out)
        return out
    check_output_is_new(out)
    counts = Counter[str]()
    with lock_directory(staging_directory, out) as lock:
        is_resumed = bool(_read_task_records(staging_directory))
        if is_resumed:
            stored_origin = read_json(staging_directory / _ORIGIN_FILE, dict)
            _check_same_origin(staging_directory, stored_origin, origin)
        write_json(staging_directory / _ORIGIN_FILE, origin, lock)
        try:
            with replace_atomically(out.resolve(), lock) as directory:
                samples = _accumulate_counts(produce_results(lock), origin.get("label"), counts)
                store.write_store(directory, samples, origin, get_versions(*packages), counts)
                check_output_is_new(out)
        except InputError:
            if not is_resumed:  # an unreachable cluster must not discard completed tasks
                lock.clear_directory()
            raise
        lock.clear_directory()
    summary = format_counts(counts)
    if "read" in origin:
        summary += f" ({format_source_metadata(origin['read'])})"
    if counts["jets"]:
        log.log(logging.WARNING if counts[HOLES] else logging.INFO, "%s", summary)
    else:
        log.warning("The store is empty, because %s: %s", explain_empty_store(counts), summary)
    return out


def _check_same_origin(directory: Path, stored: dict[str, Any], requested: dict[str, Any]) -> None:
    if mismatch := find_mismatch(stored, requested):
        raise InputError(
            f"{directory}: holds jets with {mismatch}; choose a new output or remove it"
        )


def _read_task_records(staging_directory: Path) -> dict[Path, _TaskRecord]:
    """Return the record of each completed task, in task order, by the path of its shard."""
    paths = sorted(staging_directory.glob("[0-9]*.json"))
    return {path.with_suffix(".parquet"): read_json(path, _TaskRecord) for path in paths}


def _run_tasks(job: Job, lock: DirectoryLock, workers: int | None, scheduler: str | None) -> None:
    """Run the remaining tasks, and write a shard and a record for each in the locked directory."""
    records = _read_task_records(lock.directory).values()
    if records:
        log.info("Resuming after %d completed tasks", len(records))
    remaining_jets = (job.max_jets or sys.maxsize) - sum(x.counts["jets"] for x in records)
    remaining_tasks = islice(_defer_iteration_error(job.tasks), len(records), None)
    # Tasks in flight run to completion, because joblib warns when it cancels them.
    tasks = takewhile(lambda _: remaining_jets > 0, remaining_tasks)
    results = map_on_workers(_try_task, tasks, workers, scheduler)
    first_error = None
    with show_progress(job.title, job.work) as bar:
        bar.advance(sum(record.work for record in records))
        for index, result in enumerate(results, start=len(records)):
            if remaining_jets <= 0:
                continue
            if isinstance(result, InputError):
                first_error = result
                remaining_jets = 0
                continue
            sample = result.sample[:remaining_jets]
            with replace_atomically(lock.directory / f"{index:08}.parquet", lock) as path:
                store.write_shard(path, sample)
            record = _TaskRecord(sample.radius, {**result.counts, "jets": len(sample)}, result.work)
            write_json(lock.directory / f"{index:08}.json", record, lock)
            remaining_jets -= len(sample)
            bar.advance(result.work)
    if first_error:
        raise first_error


def _defer_iteration_error(tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield `tasks`, turning an `InputError` from the iterator into a last task that raises it."""
    try:
        yield from tasks
    except InputError as error:
        yield functools.partial(_raise_error, error)


def _raise_error(error: InputError) -> NoReturn:
    raise error


def _try_task(task: Task) -> TaskResult | InputError:
    """Return the task's result or error, so that errors are reported in input order."""
    try:
        return task()
    except InputError as error:
        return error


def _accumulate_counts(
    results: Iterable[TaskResult], label: str | None, counts: Counter[str]
) -> Iterator[Sample]:
    """Yield each result's sample, with `label` as its default class, and add to `counts`."""
    radii = set()
    for sample, task_counts, _ in results:
        counts.update({**task_counts, "jets": len(sample)})
        radii.add(sample.radius)
        if len(radii) > 1:
            raise InputError(f"these jets differ in radius: {', '.join(sorted(map(str, radii)))}")
        yield sample.replace(classes=[label]) if label and not sample.classes else sample
