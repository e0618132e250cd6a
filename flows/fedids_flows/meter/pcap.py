"""The file formats pcap and pcapng."""

import struct
from collections.abc import Iterator

import numpy as np

from fedids_base.errors import FedidsError
from fedids_flows.meter.frames import SECOND, Buffer, Frames, Integers, find_records, view_lengths

MAX_RECORD_BYTES, MAX_INTERFACES, MAX_BATCH_RECORDS = 16 << 20, 4096, 100_000
_MICROSECOND_MAGIC, _NANOSECOND_MAGIC = b"\xa1\xb2\xc3\xd4", b"\xa1\xb2\x3c\x4d"
_PCAP_MAGIC, _PCAPNG_MAGIC = (_MICROSECOND_MAGIC, _NANOSECOND_MAGIC), b"\x1a\x2b\x3c\x4d"
_SECTION, _INTERFACE, _OBSOLETE_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_TIME_RESOLUTION, _TIME_OFFSET = 9, 14  # options of an interface
_MAX_TIME = 2**32 * SECOND


def is_capture(head: bytes) -> bool:
    """Return whether `head` has the magic number of pcap or pcapng, in either byte order."""
    if head.startswith(_SECTION.to_bytes(4)):
        return _PCAPNG_MAGIC in (head[8:12], head[8:12][::-1])
    return head[:4] in _PCAP_MAGIC or head[:4][::-1] in _PCAP_MAGIC


def read_frames(chunks: Iterator[bytes], source: str) -> Iterator[Frames]:
    """Yield the frames in `chunks`, which are the content of the capture `source`."""
    head = b""
    while len(head) < 24 and (chunk := next(chunks, None)):
        head += chunk
    is_pcapng = head.startswith(_SECTION.to_bytes(4))
    layout = _PcapngLayout(head) if is_pcapng else _PcapLayout(head)
    buffer, first = Buffer(head), layout.first_record
    while True:
        lengths = view_lengths(buffer.data, layout.length_offset, layout.byte_order)
        lengths = lengths[: max(buffer.size - 11, 0)]
        bounds = find_records(lengths, first, layout.uncounted_bytes, MAX_BATCH_RECORDS)
        is_invalid = (np.diff(bounds) < 12) | (np.diff(bounds) > MAX_RECORD_BYTES)
        count = np.append(is_invalid | (bounds[1:] > buffer.size), True).argmax()
        try:
            if count:
                yield layout.locate_frames(buffer, bounds[:count])
        except ValueError, struct.error:
            break
        if is_invalid[count : count + 1].any():
            break
        if count == MAX_BATCH_RECORDS:
            first = int(bounds[count])
            continue
        if (chunk := next(chunks, None)) is None:
            if bounds[count] == buffer.size:
                return
            break
        buffer, first = Buffer(buffer.data[bounds[count] : buffer.size], chunk), 0
    raise FedidsError(f"{source} is a corrupt or truncated capture; copy it again.")


class _PcapLayout:
    first_record, length_offset, uncounted_bytes = 24, 8, 16

    def __init__(self, head: bytes) -> None:
        self.byte_order = ">" if head[:4] in _PCAP_MAGIC else "<"
        self._divisor = 1000 if _NANOSECOND_MAGIC in (head[:4], head[:4][::-1]) else 1
        self._link_type = Buffer(head).read(np.array([20]), 4, self.byte_order)[0] & 0xFFFF

    def locate_frames(self, buffer: Buffer, records: Integers) -> Frames:
        seconds, fractions, captured_sizes, wire_sizes = (
            buffer.read(records + offset, 4, self.byte_order) for offset in (0, 4, 8, 12)
        )
        times = seconds * SECOND + fractions // self._divisor
        link_types = np.full(len(records), self._link_type)
        return Frames(buffer, times, link_types, records + 16, captured_sizes, wire_sizes)


class _PcapngLayout:
    first_record, length_offset, uncounted_bytes = 0, 4, 0

    def __init__(self, head: bytes) -> None:
        self.byte_order = ">" if head[8:12] == _PCAPNG_MAGIC else "<"
        # The current section's link types, ticks a second, and offsets in seconds.
        self._interfaces = np.empty((0, 3))

    def locate_frames(self, buffer: Buffer, blocks: Integers) -> Frames:
        """Raise ValueError if one of `blocks` contradicts its length or the interfaces."""

        def read_field(offset: int, size: int = 4) -> Integers:
            return buffer.read(blocks + offset, size, self.byte_order)

        types = read_field(0)
        added = [self._parse_interface(buffer, block) for block in blocks[types == _INTERFACE]]
        interfaces = np.vstack([self._interfaces, np.reshape(added, (-1, 3))])
        # Each section numbers its interfaces from 0.
        counts = len(self._interfaces) + np.cumsum(types == _INTERFACE)
        bases = np.maximum.accumulate(np.where(types == _SECTION, counts, 0))
        self._interfaces = interfaces[bases[-1] :]

        is_packet = np.isin(types, (_OBSOLETE_PACKET, _SIMPLE_PACKET, _PACKET))
        blocks, types, counts, bases = (
            array[is_packet] for array in (blocks, types, counts, bases)
        )
        is_simple = types == _SIMPLE_PACKET  # which has no time and no interface number
        indices = bases + np.where(types == _PACKET, read_field(8), read_field(8, 2)) * ~is_simple
        header_sizes = np.where(is_simple, 12, 28)
        capacities = read_field(4) - header_sizes - 4
        wire_sizes = np.where(is_simple, read_field(8), read_field(24))
        sizes = np.where(is_simple, wire_sizes.clip(max=capacities).clip(0), read_field(20))
        is_invalid = (indices >= counts) | (sizes > capacities)
        if is_invalid.any() or len(self._interfaces) > MAX_INTERFACES:
            raise ValueError
        link_types, rates, time_offsets = interfaces[indices].T
        ticks = (read_field(12) * 2.0**32 + read_field(16)) * ~is_simple
        times = (ticks * (SECOND / rates) + time_offsets * SECOND).clip(0, _MAX_TIME).round()
        columns = times.astype(np.int64), link_types.astype(np.int64), blocks + header_sizes
        return Frames(buffer, *columns, sizes, wire_sizes)

    def _parse_interface(self, buffer: Buffer, block: int) -> tuple[float, float, float]:
        size, link_type = struct.unpack_from(f"{self.byte_order}4xIH", buffer.data, block)
        offset, rate, time_offset = block + 16, float(SECOND), 0
        while offset + 8 <= block + size:
            code, length, value = struct.unpack_from(f"{self.byte_order}HHq", buffer.data, offset)
            if code == _TIME_RESOLUTION:
                exponent = buffer.data[offset + 4]
                rate = (2.0 if exponent & 0x80 else 10.0) ** (exponent & 0x7F)
            elif code == _TIME_OFFSET:
                time_offset = value
            offset += 4 + length + -length % 4
        return link_type, rate, time_offset
