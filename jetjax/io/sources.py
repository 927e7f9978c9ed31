"""The options that readers take, and the sources of jets or events that they return."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from jetjax.data.classes import Names
from jetjax.data.columns import format_names
from jetjax.data.coordinates import parse_unit
from jetjax.data.particles import Events, Particles
from jetjax.data.sample import Sample
from jetjax.errors import InputError

Classes = tuple[str | int, ...]

UNSTORED = "unstored"  # the key under which jets without stored constituents are counted


class ReadOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The options for reading files, which `jetjax.load` and `jetjax.convert` document."""

    radius: float | None = None
    signal: Classes | str | int = ()
    background: Classes | str | int = ()
    tree: str | None = None
    columns: dict[str, str | tuple[str, ...]] = {}
    unit: str | None = None
    padding: float | None = None
    rows: Literal["jets", "events"] | None = None
    jets: str | None = None
    particles: str | None = None
    weight: str | int | None = None
    keep: tuple[str, ...] | str = "*"
    classes: tuple[str, ...] | dict[str | int, str] = ()
    collections: dict[str, dict[str, str]] = {}
    offsets: dict[str, str] = {}
    counts: dict[str, str] = {}
    group_by: tuple[str, ...] | str = ()

    def __post_init__(self) -> None:
        if self.unit is not None:
            msgspec.structs.force_setattr(self, "unit", parse_unit(self.unit))
        if self.jets and self.particles:
            raise ValueError("give `jets` for a file's own jets, or `particles` to cluster them")
        for option in ("collections", "offsets", "counts", "group_by"):
            if getattr(self, option) and not self.columns:
                raise ValueError(f"`{option}` requires `columns`")
        if self.group_by and (self.offsets or self.counts):
            raise ValueError("`group_by` excludes `offsets` and `counts`")

    def select_columns(self, names: Collection[str]) -> list[str]:
        """Return the names that match a pattern of `keep`. A pattern without a match raises."""
        selected = set()
        for pattern in [self.keep] if isinstance(self.keep, str) else self.keep:
            matches = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
            if not matches and pattern not in ("*", ""):
                raise InputError(f"has no column {pattern!r} to keep; it has {format_names(names)}")
            selected |= matches
        return [name for name in names if name in selected]

    def reject_options(self, *options: str, layout: str) -> None:
        """Reject any of `options` that is set, since `layout` would ignore it.

        The unit may always be stated as GeV.
        """
        stated = msgspec.to_builtins(self)
        for option in options:
            if option in stated and (option, stated[option]) != ("unit", "GeV"):
                raise InputError(f"is read as {layout}, which takes no `{option}`")


class JetChunk(NamedTuple):
    """A chunk of a file's jets.

    Attributes:
        counts: the number of events read, and of jets omitted for each reason.
        event: the row of each jet's event, if the jets are those stored in an event file.
        truth: the particles of those events that jets may be matched to.
    """

    sample: Sample
    counts: Counter[str]
    event: np.ndarray | None = None
    truth: Particles | None = None


class JetSource(NamedTuple):
    """An open file of jets. Bulk data is read only when its chunks are iterated.

    Attributes:
        metadata: for the user: the layout, collection, weight and unit.
        classes: the class names of every chunk.
        has_events: whether the jets are those stored in an event file, to which cuts can apply.
    """

    metadata: dict[str, str]
    chunks: Iterator[JetChunk]
    classes: Names = ()
    has_events: bool = False


class EventSource(NamedTuple):
    """An open file of events, whose particles have yet to be clustered.

    Attributes:
        metadata: for the user, as in `JetSource`.
        batches: functions that each read a batch of events, in any process.
        fields: the fields that the file provides beside the momenta; None for all.
        stored_jet_radius: if the file has only the particles of its stored jets, the largest
            radius among those, or infinity if it is unknown. None if its events are complete.
    """

    metadata: dict[str, str]
    batches: Iterator[Callable[[], Events]]
    classes: Names = ()
    fields: tuple[str, ...] | None = None
    stored_jet_radius: float | None = None


Source = JetSource | EventSource


def merge_source_metadata(per_file: Iterable[dict[str, str]]) -> dict[str, str]:
    """Merge the metadata of several files, joining the distinct values of a key with " / "."""
    distinct_values: dict[str, dict[str, None]] = {}
    for metadata in per_file:
        for key, value in metadata.items():
            distinct_values.setdefault(key, {})[value] = None
    return {key: " / ".join(values) for key, values in distinct_values.items()}


def format_source_metadata(metadata: dict[str, str]) -> str:
    """Format a source's metadata as one line."""
    return "; ".join(f"{key}: {value}" for key, value in metadata.items())
