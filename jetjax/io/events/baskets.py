"""A fast reader for simple TTree branches, which decodes their baskets directly.

NanoAOD has hundreds of such branches, in baskets so small that uproot's overhead per basket
dominates. The binary layouts are those of ROOT's TKey and TBasket.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
import uproot
from isal import isal_zlib

_KEY_LENGTHS = struct.Struct(">6xi4xh")  # fObjlen, the uncompressed length; and fKeylen
_VALUES_END = struct.Struct(">ix")  # fLast, at the key's end; an offset from the key's start
_BLOCK_HEADER_BYTES = 9  # of which the last three are the block's uncompressed length
_TYPE_CODES = {"O": "?", "B": "i1", "S": "i2", "I": "i4", "L": "i8", "F": "f4", "D": "f8"}
_LEAF_DTYPES = {f"TLeaf{letter}": code for letter, code in _TYPE_CODES.items()}


def is_plain(branch: Any) -> bool:
    """Return whether each entry is one number, or a list whose length is in a counter branch."""
    if getattr(branch, "classname", None) != "TBranch" or branch.embedded_baskets:
        return False
    leaves = branch.member("fLeaves")
    return (
        len(leaves) == 1 and leaves[0].classname in _LEAF_DTYPES and leaves[0].member("fLen") == 1
    )


def read_values(branch: Any, entries: range) -> np.ndarray:
    """Read the concatenated values of these entries, from a branch that `is_plain`."""
    (leaf,) = branch.member("fLeaves")
    code = _LEAF_DTYPES[leaf.classname]
    dtype = np.dtype(">" + (code.replace("i", "u") if leaf.member("fIsUnsigned") else code))
    offsets = branch.entry_offsets
    first_basket = bisect_right(offsets, entries.start) - 1
    end_basket = bisect_left(offsets, entries.stop)
    parts = [np.frombuffer(_read_basket(branch, x), dtype) for x in range(first_basket, end_basket)]
    array = np.concatenate(parts, dtype=dtype.newbyteorder("="))
    leading_count = _count_values(branch, range(offsets[first_basket], entries.start))
    trailing_count = _count_values(branch, range(entries.stop, offsets[end_basket]))
    return array[leading_count : len(array) - trailing_count]


def _count_values(branch: Any, entries: range) -> int:
    if not entries or branch.count_leaf is None:
        return len(entries)
    counts = branch.count_branch.array(None, entries.start, entries.stop, library="np")
    return int(counts.sum())


def _read_basket(branch: Any, index: int) -> memoryview:
    """Return a basket's uncompressed values, without the entry offsets that may follow them."""
    length = int(branch.member("fBasketBytes")[index])
    file_offset = int(branch.member("fBasketSeek")[index])
    basket = memoryview(os.pread(branch.file.file_path.fileno(), length, file_offset))
    uncompressed_length, key_length = _KEY_LENGTHS.unpack_from(basket)
    (values_end,) = _VALUES_END.unpack_from(basket, key_length - _VALUES_END.size)
    if len(basket) < length:
        raise OSError(f"the file ends within a basket of {branch.name}")
    content = _decompress_basket(basket[key_length:], uncompressed_length)
    return memoryview(content)[: values_end - key_length]


def _decompress_basket(data: memoryview, length: int) -> Any:
    if len(data) == length:
        return data
    if data[:2] == b"ZL" and int.from_bytes(data[6:_BLOCK_HEADER_BYTES], "little") == length:
        return isal_zlib.decompress(data[_BLOCK_HEADER_BYTES:], bufsize=length)  # 2x zlib's speed
    chunk = uproot.source.chunk.Chunk.wrap(None, np.frombuffer(data, np.uint8))
    cursor = uproot.source.cursor.Cursor(0)
    return uproot.compression.decompress(chunk, cursor, {}, len(data), length).raw_data
