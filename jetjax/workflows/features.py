"""`write_features`: compute named feature sets and write them as a table."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jetjax._compile import CachedJit
from jetjax._runtime.batching import capture_jax_config, compute, infer_output_shapes
from jetjax._runtime.files import PathLike, get_versions
from jetjax._runtime.progress import show_progress
from jetjax._runtime.threads import map_in_threads
from jetjax.data.columns import rename_reserved_columns
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.features.feature_sets import FEATURE_SETS, Columns, FeatureRequest
from jetjax.io.loading import Data, ensure_list, load
from jetjax.io.output import check_output, write_table
from jetjax.workflows.load_events import load_events

_MAX_VALUES_PER_CHUNK = 2**24
_MAX_JETS_PER_CHUNK = 100_000
# On an accelerator, one chunk is read while another is computed, and an earlier one is written.
_ACCELERATOR_CHUNK_THREADS = 2


def write_features(
    data: Data,
    sets: str | Sequence[str],
    out: PathLike,
    *,
    m: int = 8,
    radius: float | None = None,
    jets: str | None = None,
    weight: str | int | None = None,
    events: bool = False,
) -> Path:
    """Write named feature sets as a table with one row per jet, in input order.

    The feature columns follow the jets' own. The file's metadata records every set's options.

    Args:
        data: a sample or a path, or a list of them.
        sets: any of nbody, nsubjettiness, image, telescoping, soft_drop, trim, filter, subjets,
            exclusive_subjets, merging_scales, efps, eec, e3c, correlators, angularities, charge,
            lund, lund_image, lund_tree and cms. Options of a set's function follow its name, as in
            "soft_drop:z_cut=0.2,beta=1". If a set's column names are already in use, they get its
            options, or else its name, as a suffix.
        out: a new Parquet, ROOT, HDF5 or CSV file. The suffix selects the format.
        m: the M of the nbody set's M-body basis.
        radius, jets, weight: as for `load`.
        events: write one row per event, from the particles that `load_events` reads from the files
            `data` with `visible_only=True`.

    Returns:
        The path of the table.
    """
    requests = [FeatureRequest.parse(text) for text in ensure_list(sets)]
    if not requests:
        raise InputError(f"sets is empty; name a feature set: {', '.join(FEATURE_SETS)}")
    requests = [x for index, x in enumerate(requests) if x not in requests[:index]]
    check_output(Path(out))
    if events:
        files = ensure_list(data)
        if jets is not None or not all(isinstance(x, str | os.PathLike) for x in files):
            raise InputError("`events` reads files of events, so it takes no sample and no `jets`")
        data, weight = load_events(files, visible_only=True, weight=weight), None
    sample = load(data, radius=radius, jets=jets, weight=weight)
    with prefix_errors(sample.name):
        records: list[Columns] = [
            {"set": x.name, "options": x.resolve_options(m, sample.radius)} for x in requests
        ]

    @CachedJit
    def compute_columns(jets: Jets) -> OrderedDict[str, Any]:
        columns = OrderedDict[str, Any]()  # JAX would sort the keys of a plain dict
        for request, record in zip(requests, records, strict=True):
            set_columns = FEATURE_SETS[request.name].columns(jets, **record["options"])
            suffix = "" if columns.keys().isdisjoint(set_columns) else request.suffix
            record["columns"] = [name + suffix for name in set_columns]
            columns.update(zip(record["columns"], set_columns.values(), strict=True))
        return columns

    apply_config = capture_jax_config()

    def compute_chunk(chunk: Sample) -> tuple[Columns, int]:
        with apply_config():
            feature_columns = compute(compute_columns, chunk)
        sample_columns = rename_reserved_columns(chunk.columns(), feature_columns)
        return sample_columns | feature_columns, len(chunk)

    def compute_chunks(jets_per_chunk: int) -> Iterator[Columns]:
        chunks = sample.iterate_slices(jets_per_chunk)
        results: Iterator[tuple[Columns, int]]
        if jax.default_backend() == "cpu":  # `compute` already uses every core
            results = map(compute_chunk, chunks)
        else:
            results = map_in_threads(compute_chunk, chunks, _ACCELERATOR_CHUNK_THREADS)
        with show_progress("Computing features", len(sample)) as bar:
            for columns, jet_count in results:
                yield columns
                bar.advance(jet_count)

    with prefix_errors(sample.name):
        shapes = jax.tree.leaves(infer_output_shapes(compute_columns, sample, 1, sample.slots))
        values_per_jet = sum(shape.size for shape in shapes)
        jets_per_chunk = min(_MAX_JETS_PER_CHUNK, max(1, _MAX_VALUES_PER_CHUNK // values_per_jet))
        metadata = {
            "features": records,
            "radius": sample.radius,
            "classes": sample.classes,
            "read": sample.origin.get("read"),
            "versions": get_versions(),
        }
        write_table(Path(out), compute_chunks(jets_per_chunk), metadata)
    return Path(out)
