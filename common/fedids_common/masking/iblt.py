"""An invertible Bloom lookup table (IBLT): summable counts of names that are not known in advance.

Each name, multiplied by its count, is added to four cells. A cell that contains one name yields
that name, and subtracting it from its other cells leaves further cells with one name.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.tensors import Array

MAX_NAME_BYTES = 128
_HASH_COUNT, _CELL_COUNT = 4, 256  # a capacity of 700 names
_CELL_WIDTH = 1 + (MAX_NAME_BYTES + 8) // 4  # the count, the name, and the hash that selects cells


def encode_counts(counts: Mapping[str, int]) -> Array:
    table = np.zeros((_HASH_COUNT, _CELL_COUNT, _CELL_WIDTH), np.uint64)
    for name, count in counts.items():
        if len(name.encode()) > MAX_NAME_BYTES:  # the server reads the message, so it omits `name`
            raise FedidsError(f"A class or column name exceeds {MAX_NAME_BYTES} bytes when masked.")
        indices, entry = _encode_name(name)
        table[range(_HASH_COUNT), indices] += entry * np.uint64(count)
    return table.ravel()


def decode_counts(total: Array) -> Counter[str]:
    """Decode `total`. Raise ValueError if it is not a sum of tables or exceeds the capacity."""
    table, counts = total.reshape(_HASH_COUNT, _CELL_COUNT, _CELL_WIDTH).copy(), Counter[str]()
    while table.any():
        previous_size = len(counts)
        for cell in table.reshape(-1, _CELL_WIDTH):
            if count := cell[0]:
                text = (cell // count)[1:].astype("<u4").tobytes()[:MAX_NAME_BYTES]
                indices, entry = _encode_name(name := text.rstrip(b"\0").decode(errors="ignore"))
                if name not in counts and np.array_equal(cell, entry * count):
                    counts[name] = int(count)
                    table[range(_HASH_COUNT), indices] -= entry * count
        if len(counts) == previous_size:
            raise ValueError(f"the summed table cannot be read after {len(counts)} names")
    return counts


def _encode_name(name: str) -> tuple[list[int], Array]:
    digest = hashlib.sha256(name.encode()).digest()[:8]
    content = b"\1\0\0\0" + name.encode().ljust(MAX_NAME_BYTES, b"\0") + digest
    return list(digest[:_HASH_COUNT]), np.frombuffer(content, "<u4").astype(np.uint64)
