"""Access to the stored collections behind an array of coffea's NanoEvents.

An array that is derived from NanoEvents refers, in its `attrs`, to the whole chunk of events. The
links are resolved there, because their indices are invalid after a cut.
"""

from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from jetjax.data.awkward_records import RecordTable
from jetjax.data.nanoaod import links
from jetjax.data.nanoaod.links import LinkedJets, LinkTable
from jetjax.errors import InputError

_JETS_PER_PUPPI_TEST = 2000
_HEADER_BRANCHES = {"lumi": "luminosityBlock"}  # the file reader's names of columns


def get_source_events(array: Any) -> Any:
    """Return the NanoEvents that `array` is derived from: an Awkward or a dask-awkward array."""
    if "@original_array" in array.attrs:
        return array.attrs["@original_array"]
    if "@events_factory" in array.attrs:
        return array.attrs["@events_factory"].events()
    raise InputError(
        "this collection no longer refers to its NanoEvents, as after pickling or ak.zip; pass a "
        "collection of the events themselves, or restore the reference with "
        "ak.Array(collection, attrs=events.attrs)"
    )


class StoredEvents:
    """A chunk of NanoEvents as the file stores it.

    Args:
        events: the NanoEvents, before any cut.
        schema_only: as for `RecordTable`.
    """

    def __init__(self, events: ak.Array, schema_only: bool = False) -> None:
        self._events = events
        self._schema_only = schema_only
        record = RecordTable(events.layout).record
        self._contents = dict(zip(record.fields, record.contents, strict=True))
        self._tables: dict[str, RecordTable] = {}
        self._linked: dict[LinkTable, tuple[LinkedJets, bool]] = {}

    @cached_property
    def link_tables(self) -> dict[str, LinkTable]:
        """The link tables by the name of their jet collection, with FatJet first."""
        lists = {name: x for name, x in self._contents.items() if x.purelist_depth > 1}
        tables = links.find_link_tables(
            {f"{name}_{field}" for name, content in lists.items() for field in content.fields}
        )
        return dict(sorted(tables.items(), key=lambda item: (item[0] != "FatJet", item[0])))

    @cached_property
    def event_branches(self) -> dict[str, tuple[RecordTable, str]]:
        """The table and field of each branch with one number per event, except triggers."""
        top_level = RecordTable(self._events.layout, self._schema_only)
        branches = {name: (top_level, name) for name in top_level.fields}
        for name, content in self._contents.items():
            if content.is_record:
                table = RecordTable(content, self._schema_only)
                branches |= {f"{name}_{field}": (table, field) for field in table.fields}
        branches |= {x: branches[name] for x, name in _HEADER_BRANCHES.items() if name in branches}
        return {name: x for name, x in branches.items() if x[0].get_dtype(x[1]).kind != "b"}

    def open_table(self, name: str) -> RecordTable:
        """Return the collection `name`, which has no fields if the events lack it."""
        if name not in self._tables:
            is_present = name in self._contents
            layout = self._get_layout(name) if is_present else ak.contents.RecordArray([], [], 0)
            self._tables[name] = RecordTable(layout, self._schema_only)
        return self._tables[name]

    def _get_layout(self, name: str) -> Any:
        """Return a collection as it is stored, even after `events[name] = ...` has replaced it."""
        layout, attrs = self._contents[name], self._events.attrs
        if self._schema_only:
            return layout
        if "@events_factory" in attrs and "@original_array" not in attrs:
            form = attrs["@form"]
            form = ak.forms.from_dict(form["contents"][form["fields"].index(name)])
            # Jets are rebuilt in any case: once packed, sorted jets have the stored form.
            if name in self.link_tables or not form.is_equal_to(layout.form, all_parameters=True):
                buffers = attrs["@events_factory"]._mapping
                return ak.from_buffers(
                    form, len(self._events), buffers, attrs["@buffer_key"], highlevel=False
                )
        elif _is_selection(layout):
            raise InputError(
                f"events.{name} was replaced by a selection, so its links are invalid; assign "
                "the selection to a variable or to another field"
            )
        return layout

    def link_jets(self, table: LinkTable) -> tuple[LinkedJets, bool]:
        """Return all jets of `table` with their links, and whether PUPPI weights apply."""
        if table not in self._linked:
            linked = links.link_jets(self.open_table, table)
            batch_indices = np.arange(len(linked.sizes)) // _JETS_PER_PUPPI_TEST
            batches = (
                linked.select_jets(batch_indices == index)
                for index in range(batch_indices.max(initial=0) + 1)
            )
            self._linked[table] = linked, links.needs_puppi_weights(batches)
        return self._linked[table]

    def find_complete_jets(self, table: LinkTable) -> np.ndarray:
        """Return which jets have all their constituents. Too many truncated jets raise."""
        linked, apply_puppi = self.link_jets(table)
        has_links = linked.sizes > 0
        is_complete = links.find_complete_jets(linked, apply_puppi) & has_links
        links.validate_truncated_count(
            table,
            "nConstituents" in linked.jets,
            int((has_links & ~is_complete).sum()),
            int(has_links.sum()),
            "pass that collection instead",
        )
        return is_complete


def _is_selection(layout: Any) -> bool:
    """Return whether a collection's layout has an index, as a cut or a sort leaves it."""
    is_plain_list = layout.is_list and layout.content.is_record
    return not is_plain_list or any(content.is_indexed for content in layout.content.contents)
