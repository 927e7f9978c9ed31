"""Conversion of Arrow tables to NumPy columns."""

import pyarrow as pa

from jetjax.data.columns import Columns


def convert_arrow_table(table: pa.Table) -> Columns:
    """Return each column as a NumPy array. Strings get a fixed-width dtype."""
    arrays = {name: table[name].to_numpy() for name in table.column_names}
    return {name: x.astype(str) if x.dtype == object else x for name, x in arrays.items()}
