"""The store: a directory of Parquet shards with one row per jet, and a manifest that lists them."""

import os
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jetjax._runtime.files import MANIFEST, read_format_version, read_json, write_json
from jetjax.data.classes import ClassNames
from jetjax.data.columns import COMPUTED_COLUMNS, RESERVED_COLUMNS, Columns
from jetjax.data.fields import FIELDS, Field, from_columns, to_columns
from jetjax.data.hashing import compute_digest
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io.arrow import convert_arrow_table

FORMAT_VERSION = 3
# Format 3 adds only collections. A store without any is format 2, which release 0.2.0 opens.
_FORMAT_WITHOUT_COLLECTIONS = 2
SHARD_JETS = 20_000
CHUNK_JETS = 1000  # per row group, the unit of reading

# A list column is named "part_" or "COLLECTION_", and then a field's component or an extra's name.
_CONSTITUENT_PREFIX = "part_"
_COUNT_NAME = "nparticles"  # of the entry counts, after "jet_" or "COLLECTION_"
_STORED_NAMES = {
    column: stored_name
    for field in FIELDS.values()
    for column, stored_name in zip(field.columns, field.stored or field.columns, strict=True)
}
_COLUMN_NAMES = {stored_name: column for column, stored_name in _STORED_NAMES.items()}
_METADATA_KEY = b"jetjax"


class Manifest(msgspec.Struct):
    """The index of a store.

    Attributes:
        origin: everything that determines the jets, such as a recipe and a seed, or files and cuts.
        versions: the versions of the packages that produced the jets.
        counts: the numbers of events read, of jets written, and of jets that each cut removed.
        shards: the jet count of each file, in order.
        footers: a hash of each file's footer. The footer holds a checksum of the content, and each
            page has its own, so a store is verified as it is read, without a separate pass.
    """

    format_version: int
    radius: float | None
    origin: dict[str, Any]
    versions: dict[str, str]
    counts: dict[str, int]
    shards: dict[str, int]
    classes: tuple[str, ...] = ()
    detectors: tuple[str, ...] = ()
    footers: dict[str, str] = {}


class _ShardMetadata(msgspec.Struct):
    """The JSON in a shard's Parquet metadata.

    Attributes:
        signal: the signal class, or None if it is undecided. Releases up to 0.2.0 do not write it.
        collections: the list columns of each further collection.
    """

    classes: tuple[str, ...] = ()
    detectors: tuple[str, ...] = ()
    checksum: int = 0
    signal: str | msgspec.UnsetType | None = msgspec.UNSET
    collections: dict[str, list[str]] | msgspec.UnsetType = msgspec.UNSET


def write_store(
    directory: Path,
    samples: Iterable[Sample],
    origin: dict[str, Any],
    versions: dict[str, str],
    counts: dict[str, int],
) -> None:
    """Write the jets of `samples`, in order, to a new directory, one shard in memory at a time."""
    directory.mkdir()
    manifest = Manifest(_FORMAT_WITHOUT_COLLECTIONS, None, origin, versions, counts, {})
    for index, sample in enumerate(_regroup_into_shards(samples)):
        name = f"jets-{index:05}.parquet"
        write_shard(directory / name, sample)
        manifest.shards[name] = len(sample)
        manifest.footers[name] = _hash_footer(directory / name)
        manifest.radius = sample.radius
        manifest.classes = sample.classes
        manifest.detectors = sample.detectors
        if sample.collection_slots:
            manifest.format_version = FORMAT_VERSION
    write_json(directory / MANIFEST, manifest)


def write_shard(path: Path, sample: Sample) -> None:
    """Write `sample` as one Parquet file, with a list column per constituent component."""
    constituents, sizes = sample.flat()
    components = _name_components(constituents, _CONSTITUENT_PREFIX)
    lists = _to_list_arrays(components, sizes)
    columns = sample.columns()
    if duplicates := components.keys() & columns.keys():
        raise InputError(
            f"a per-jet column cannot be named {min(duplicates)!r}, which is a constituent column"
        )
    collections = {}
    for name in sample.collection_slots:
        entries, counts = sample.flat(name)
        entry_components = _name_components(entries, f"{name}_")
        count_name = f"{name}_{_COUNT_NAME}"
        stored_names = Counter([*components, *columns, *entry_components, count_name])
        if duplicates := {x for x, count in stored_names.items() if count > 1}:
            raise InputError(
                f"collection {name!r} cannot be stored, because another column is also named "
                f"{min(duplicates)!r}; rename one of them"
            )
        collections[name] = list(entry_components)
        components |= entry_components
        lists |= _to_list_arrays(entry_components, counts)
        columns[count_name] = counts.astype(np.int32)
    crc = 0
    for values in (*components.values(), *columns.values()):
        crc = zlib.crc32(np.ascontiguousarray(values).data, crc)
    metadata = _ShardMetadata(
        sample.classes, sample.detectors, crc, sample.classes.signal, collections or msgspec.UNSET
    )
    float_columns = [
        f"{name}.list.element" for name, x in components.items() if x.dtype in ("f4", "f8")
    ]
    with path.open("wb") as file:
        pq.write_table(
            pa.table(lists | columns, metadata={_METADATA_KEY: msgspec.json.encode(metadata)}),
            file,
            row_group_size=CHUNK_JETS,
            compression="zstd",
            use_dictionary=False,
            # These two options save time. Byte stream splitting also improves compression.
            write_statistics=list(columns),
            use_byte_stream_split=float_columns,
            write_page_checksum=True,
        )


def _name_components(constituents: Jets, prefix: str) -> Columns:
    """Return each component and extra of flat `constituents`, under its name in a store."""
    components = {_STORED_NAMES[name]: values for name, values in to_columns(constituents).items()}
    for name, values in constituents.extras.items():
        if name in _COLUMN_NAMES:
            raise InputError(f"an extra cannot be named {name!r}, which is a column of every store")
        components[name] = np.ascontiguousarray(values)
    return {prefix + name: values for name, values in components.items()}


def _to_list_arrays(components: Columns, sizes: np.ndarray) -> dict[str, pa.Array]:
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    lists = {}
    for name, values in components.items():
        element = pa.field("element", pa.from_numpy_dtype(values.dtype), nullable=False)
        lists[name] = pa.ListArray.from_arrays(offsets, values, pa.list_(element))
    return lists


def _regroup_into_shards(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Yield full shards and then the remainder. With no jets, yield one empty shard.

    Each remainder is concatenated with the next samples, so a class has one label in all shards.
    """
    pending: list[Sample] = []
    for sample in samples:
        pending = [*filter(len, pending), sample]
        if sum(map(len, pending)) > SHARD_JETS:
            *full_shards, remainder = Sample.concatenate(pending).iterate_slices(SHARD_JETS)
            yield from full_shards
            pending = [remainder.in_memory()]
    yield Sample.concatenate(pending)


def is_store(path: Path) -> bool:
    """Return whether `path` is a directory with a manifest."""
    return (path / MANIFEST).is_file()


def read_manifest(directory: Path) -> Manifest:
    """Read a store's manifest, migrating format 1. Format 2 is a subset of format 3."""
    if not is_store(directory):
        raise InputError(f"{directory}: is not a jetjax store, as it has no {MANIFEST}")
    version = read_format_version(directory / MANIFEST, FORMAT_VERSION)
    manifest = read_json(directory / MANIFEST, Manifest)
    return _migrate_format_1(manifest) if version == 1 else manifest


def _migrate_format_1(manifest: Manifest) -> Manifest:
    """Take the single class and the detector from `origin`. Format 1 has no footer hashes."""
    label = manifest.origin.get("label")
    detector = manifest.origin.get("detector")
    # Files converted with detector "none" may already include a detector simulation.
    is_detector_known = detector and (detector != "none" or "recipe" in manifest.origin)
    return msgspec.structs.replace(
        manifest,
        classes=(label,) if label else (),
        detectors=(detector,) if is_detector_known else (),
    )


def read_store(directory: Path) -> Sample:
    """Read a store's per-jet columns. The constituents are read lazily."""
    manifest = read_manifest(directory)
    shard_names = {path.name for path in directory.glob("[!._]*.parquet")}
    if missing := manifest.shards.keys() - shard_names:
        raise InputError(f"{directory / min(missing)}: is missing from the store")
    if unlisted := shard_names - manifest.shards.keys():
        raise InputError(
            f"{directory / min(unlisted)}: is not listed in {MANIFEST}; move it out of the store"
        )
    shards = []
    for name, jet_count in manifest.shards.items():
        path = directory / name
        shard = read_shard(path)
        if len(shard) != jet_count:
            raise InputError(f"{path}: has {len(shard)} jets, but {MANIFEST} lists {jet_count}")
        if name in manifest.footers and manifest.footers[name] != _hash_footer(path):
            raise InputError(f"{path}: is damaged or replaced: its hash is not that in {MANIFEST}")
        shards.append(shard)
    sample = Sample.concatenate(shards)
    classes = sample.classes or manifest.classes
    # Up to 0.2.0, only `origin` recorded that the user had selected the signal, which is label 1.
    read_options = manifest.origin.get("reading", [])
    if len(classes) == 2 and any(x.get("signal") or x.get("background") for x in read_options):
        classes = ClassNames(classes, classes[1])
    return sample.replace(
        radius=manifest.radius,
        name=str(directory),
        origin=manifest.origin,
        classes=classes,
        detectors=manifest.detectors,
    )


def read_shard(path: Path) -> Sample:
    """Read one shard's per-jet columns. The constituents are read lazily."""
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        list_names = [
            x.name for x in schema if pa.types.is_list(x.type) or pa.types.is_large_list(x.type)
        ]
        lazy_names = {*list_names, *COMPUTED_COLUMNS} - {"jet_nparticles"}
        columns = convert_arrow_table(
            file.read([name for name in schema.names if name not in lazy_names])
        )
        metadata_json = (schema.metadata or {}).get(_METADATA_KEY, b"{}")
        metadata = msgspec.json.decode(metadata_json, type=_ShardMetadata)
        classes = metadata.classes
        if metadata.signal is not msgspec.UNSET:
            classes = ClassNames(classes, metadata.signal)
        row_counts = [file.metadata.row_group(x).num_rows for x in range(file.num_row_groups)]
        open_reader = partial(_ShardReader, path, np.cumsum([0, *row_counts]))
        collections = {}
        for name, names in (metadata.collections or {}).items():
            collections[name] = open_reader(f"{name}_", names, columns.pop(f"{name}_{_COUNT_NAME}"))
            list_names = [x for x in list_names if x not in names]
        return Sample.from_file(
            open_reader(_CONSTITUENT_PREFIX, list_names, columns["jet_nparticles"], collections),
            labels=columns.get("label"),
            weights=columns["weight"],
            event_ids=columns["event_id"],
            classes=classes,
            detectors=metadata.detectors,
            per_jet={
                name: values for name, values in columns.items() if name not in RESERVED_COLUMNS
            },
        )


class _ShardReader:
    """Reads the constituents of one shard, or the entries of one collection, by row group."""

    def __init__(
        self,
        path: Path,
        chunk_starts: np.ndarray,
        prefix: str,
        list_names: list[str],
        sizes: np.ndarray,
        collections: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = str(path)
        self.sizes = sizes
        self.chunk_starts = chunk_starts
        self._path = path.absolute()
        self.collections = collections or {}
        self._count_name = ("jet_" if prefix == _CONSTITUENT_PREFIX else prefix) + _COUNT_NAME
        stored_names = {name: name.removeprefix(prefix) for name in list_names}
        self._column_names = {name: _COLUMN_NAMES.get(x, x) for name, x in stored_names.items()}
        self.fields = self._build_constituents({name: np.zeros(0) for name in list_names}).fields

    def read(self, chunks: list[int], fields: Collection[str]) -> Jets:
        """Return `p4` and `fields` of all constituents in the row groups `chunks`, flattened."""
        requested = {
            x for name in ("p4", *fields) for x in FIELDS.get(name, Field((name,))).columns
        }
        names = [name for name, column in self._column_names.items() if column in requested]
        starts: list[int] = self.chunk_starts.tolist()
        sizes_by_chunk = [self.sizes[starts[chunk] : starts[chunk + 1]] for chunk in chunks]
        sizes = np.concatenate(sizes_by_chunk or [self.sizes[:0]])
        with _open_parquet(self._path) as file:
            table = file.read_row_groups(chunks, names)
            lists = {name: table[name].combine_chunks() for name in names}
            for name, values in lists.items():
                if (values.value_lengths().to_numpy() != sizes).any():
                    raise InputError(
                        f"the lists of {name} differ in length from {self._count_name}"
                    )
            return self._build_constituents(
                {name: x.flatten().to_numpy(zero_copy_only=False) for name, x in lists.items()}
            )

    def read_computed_columns(self) -> Columns:
        """Return the stored per-jet kinematic columns."""
        with _open_parquet(self._path) as file:
            return convert_arrow_table(file.read(COMPUTED_COLUMNS))

    def _build_constituents(self, components: Columns) -> Jets:
        fields = from_columns({self._column_names[name]: x for name, x in components.items()})
        return Jets.unchecked(**fields, copy=False)


def _hash_footer(path: Path) -> str:
    """Hash the end of a Parquet file: the footer, its 4-byte length and the 4-byte magic number."""
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        footer_length = int.from_bytes(file.read(4), "little")
        file.seek(-8 - footer_length, os.SEEK_END)
        return compute_digest(file.read())


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    with prefix_errors(path):
        try:
            # Arrow would parse a relative path with a colon as a URI.
            with pq.ParquetFile(path.absolute(), page_checksum_verification=True) as file:
                yield file
        except (pa.ArrowException, OSError, KeyError, UnicodeError, msgspec.DecodeError) as error:
            raise InputError(f"is truncated or damaged: {error}") from error
