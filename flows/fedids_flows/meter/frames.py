"""A batch of captured frames, and vectorised reads of their bytes."""

import operator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Integers = NDArray[np.int64]
type Mask = NDArray[np.bool_]

SECOND = 1_000_000
LINK_ETHERNET, LINK_RAW = 1, 101  # pcap's link types
_PADDING = bytes(256)  # so that the longest read, a DNS name, fits at any offset


class Buffer:
    """Untrusted bytes. A read out of bounds gives arbitrary values, which the caller must mask."""

    def __init__(self, *parts: bytes) -> None:
        self.data = b"".join([*parts, _PADDING])
        self.size = len(self.data) - len(_PADDING)

    def read_values(self, offsets: Integers, dtype: str) -> NDArray[np.generic]:
        values = np.ndarray(self.size + 1, dtype, self.data, strides=(1,))
        return np.asarray(values[offsets.clip(0, self.size)])

    def read(self, offsets: Integers, size: int = 1, byte_order: str = ">") -> Integers:
        """Return the unsigned integers of `size` bytes at `offsets`."""
        return self.read_values(offsets, f"{byte_order}u{size}").astype(np.int64)


class Frames(NamedTuple):
    buffer: Buffer
    times: Integers
    link_types: Integers
    offsets: Integers
    captured_sizes: Integers
    wire_sizes: Integers


def find_records(lengths: NDArray[np.uint32], first: int, padding: int, limit: int) -> Integers:
    """Return the offsets of a chain of records from `first`, and the offset after the last one.

    The record at an offset takes `lengths[offset] + padding` bytes. The chain ends outside
    `lengths`, or after `limit` records.
    """
    offsets = [first]
    # The iterators read the list while it grows, which is twice as fast as a Python loop.
    sizes = map(padding.__add__, map(lengths.item, offsets))
    with suppress(IndexError):
        offsets.extend(islice(map(operator.add, offsets, sizes, strict=False), limit))
    return np.array(offsets, np.int64)


def view_lengths(data: bytes, field_offset: int, byte_order: str) -> NDArray[np.uint32]:
    """Return for each offset in `data` the 32-bit integer that is `field_offset` bytes later."""
    fields = memoryview(data)[field_offset:]
    return np.ndarray(max(len(fields) - 3, 0), f"{byte_order}u4", fields, strides=(1,))
