"""`RecordTable`: reads single fields of an Awkward array of records, without touching the others.

It works on layouts, so a virtual array loads only the fields that are read, and a typetracer
reports only those to dask-awkward.
"""

from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from jetjax.data.columns import Columns, format_names
from jetjax.errors import InputError


class RecordTable:
    """The records of an array at any depth, as a table with one row per record that is not None.

    Args:
        layout: the array's layout. A typetracer gives a table without rows.
        schema_only: give a table without rows, and neither read nor touch any data.

    Attributes:
        record: the layout of the records.
    """

    def __init__(self, layout: Any, schema_only: bool = False) -> None:
        self.layout = self.record = layout
        while not self.record.is_record:
            if not hasattr(self.record, "content"):
                raise InputError(f"expected records of one type, not {str(layout.form.type)[:200]}")
            self.record = self.record.content
        self._schema_only = schema_only
        self._is_tracer = ak.backend(layout) == "typetracer"
        self._columns: Columns = {}

    @cached_property
    def _dtypes(self) -> dict[str, np.dtype]:
        dtypes = {}
        for name, content in zip(self.record.fields, self.record.contents, strict=True):
            is_optional = content.is_option
            while content.is_option or content.is_indexed:
                content = content.content
            if content.is_numpy and content.purelist_depth == 1 and content.dtype.kind in "biuf":
                dtypes[name] = np.result_type(content.dtype, *[np.float32] * is_optional)
        return dtypes

    @property
    def fields(self) -> list[str]:
        """The fields that hold one number per record."""
        return list(self._dtypes)

    def __contains__(self, name: str) -> bool:
        return name in self._dtypes

    def __getitem__(self, name: str) -> np.ndarray:
        """Return a field as a flat array, with NaN for a missing value."""
        if name not in self._columns:
            if self._is_tracer and not self._schema_only:
                self.get_nested(name)
            if self._is_tracer or self._schema_only:
                self._columns[name] = np.empty(0, self.get_dtype(name))
            else:
                self._columns[name] = ak.to_numpy(ak.flatten(self.get_nested(name), axis=None))
        return self._columns[name]

    def get_dtype(self, name: str) -> np.dtype:
        if name not in self:
            raise InputError(f"has no numeric field {name}; it has {format_names(self.fields)}")
        return self._dtypes[name]

    def get_nested(self, name: str) -> ak.Array:
        """Return a field with the nesting of the records; of length 0 for a typetracer."""
        dtype, content = self.get_dtype(name), self.record.content(name)
        if self._is_tracer:
            ak.typetracer.touch_data(_replace_records(self.layout, content))
        if content.is_option:
            content = ak.fill_none(ak.values_astype(content, dtype), dtype.type(np.nan)).layout
        nested = _replace_records(self.layout, content)
        return ak.Array(nested.form.length_zero_array() if self._is_tracer else nested)

    def read_counts(self, name: str) -> np.ndarray:
        """Return the number of records in each event. No field is read."""
        if self._is_tracer and not self._schema_only:
            self.get_nested(name)
        if self._is_tracer or self._schema_only:
            return np.empty(0, np.int64)
        return ak.to_numpy(ak.num(self.layout))


def _replace_records(layout: Any, content: Any) -> Any:
    """Return `layout` with `content` in place of its records."""
    if layout.is_record:
        return content
    inner = _replace_records(layout.content, content)
    if inner.is_indexed and (layout.is_indexed or layout.is_option):  # these cannot be nested
        inner = inner.project()
    return layout.copy(content=inner, parameters=None)
