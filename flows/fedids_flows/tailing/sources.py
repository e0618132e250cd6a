"""The live sources of a sensor: a log, a network interface, or nfcapd's output directory."""

import os
import socket
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.formats.nfcapd import ROTATED_FILENAME, find_nfdump, parse_with_nfdump
from fedids_flows.formats.nfdump import NfdumpJsonParser
from fedids_flows.formats.packets import PacketParser
from fedids_flows.meter.frames import SECOND
from fedids_flows.meter.interface import BLOCK_TIMEOUT_MS, PacketRing
from fedids_flows.operations import FlowGapTracker, concat_flows
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import Records
from fedids_flows.tailing.rotation import LogPosition
from fedids_flows.tailing.tail import LogTailer

LISTING_SECONDS = 2  # between two listings of a directory
PERIOD_SECONDS = 300  # nfcapd's default rotation interval
CAPTURE_SECONDS = 0.5  # between two reads of a capture, since each has a fixed cost


class LiveSource(Protocol):
    position: LogPosition
    is_behind: bool  # the last poll left more to read

    @property
    def backlog(self) -> int:
        """The number of unread bytes."""

    def poll(self) -> Records | None:
        """Return the next records, which may be empty, or None if there is no new data."""

    def close(self) -> None: ...


def open_live_source(
    path: Path,
    mapping: Mapping[str, str],
    stats: ReadStats,
    position: LogPosition | None,
    warn_if_missing: bool,
) -> LiveSource:
    if path.is_dir():
        return NfcapdSource(path, stats, position)
    return LogTailer(path, mapping, stats, position, warn_if_missing)


class InterfaceSource:
    """A live capture, which reports an open connection repeatedly as it grows."""

    is_behind, backlog = False, 0

    def __init__(self, interface: str, stats: ReadStats) -> None:
        if interface not in (names := [name for _, name in socket.if_nameindex()]):
            raise FedidsError(f"--interface must be one of {', '.join(names)}, got {interface!r}.")
        self.position, self._interface, self._stats = LogPosition(), interface, stats
        self._index, self._next_read = socket.if_nametoindex(interface), 0.0
        self._parser = PacketParser(interface, stats, is_live=True)
        try:
            self._ring = PacketRing(interface)
        except OSError as error:
            remedy = "check that the interface is up"
            if "not permitted" in str(error.strerror):
                remedy = "give fedids the capability CAP_NET_RAW"
            raise FedidsError(
                f"Cannot capture on {interface} ({error.strerror})", f"{remedy}."
            ) from None

    def poll(self) -> Records | None:
        if time.monotonic() < self._next_read and not self._ring.is_filling:
            return None
        if (self._index, self._interface) not in socket.if_nameindex():
            raise FedidsError(f"The interface {self._interface} was removed; restore it first.")
        self._next_read = time.monotonic() + CAPTURE_SECONDS
        records = self._read_ring()
        return _add_gaps(records) if any(map(len, records)) or self._ring.is_filling else None

    def finish(self) -> Records:
        """End the capture, and return the connections that were still open."""
        time.sleep(2 * BLOCK_TIMEOUT_MS / 1000)  # until the kernel completes its current block
        flows, names = zip(self._read_ring(), self._parser.finish(), strict=True)
        return _add_gaps(Records(concat_flows(flows), pl.concat(names)))

    def close(self) -> None:
        self._ring.close()

    def _read_ring(self) -> Records:
        now = time.time_ns() // 1000 - SECOND  # the kernel may still hold later packets
        frames = self._ring.read_frames()
        if drop_count := self._ring.pop_drop_count():
            self._stats.dropped_packets += drop_count
            self._stats.warn_once(
                f"Packets arrive on {self._interface} faster than they are read, so the kernel "
                "drops some; mirror less traffic, or give the sensor more CPU time."
            )
        return self._parser.parse(frames, int(frames.times.min(initial=now)))


class NfcapdSource:
    """The files that nfcapd completes in a directory tree.

    The position's `head` lists the last file that was read for each exporter.
    """

    def __init__(self, directory: Path, stats: ReadStats, position: LogPosition | None) -> None:
        names = (path.name for path in directory.rglob("*") if path.is_file())
        visible = [name for name in names if not name.startswith(".")]
        if visible and not any(name.startswith("nfcapd.") for name in visible):
            raise FedidsError(
                f"{directory} cannot be followed; name a live log, such as conn.log, or the "
                "directory that nfcapd writes to."
            )
        find_nfdump(directory)
        self.position, self.is_behind = position or LogPosition(), False
        self._directory, self._stats = directory, stats
        self._parser = NfdumpJsonParser(str(directory))
        self._pending: deque[Path] = deque()
        self._batches: Iterator[Records] = iter(())
        self._listed_at = 0.0
        last_paths = [Path(os.fsdecode(name)) for name in self.position.head.split(b"\0") if name]
        self._last_paths = {_get_exporter_key(path): path for path in last_paths}
        for path in last_paths:  # to restore the records whose reverse direction is pending
            deque(self._read(directory / path, ReadStats(quiet=True)), maxlen=0)

    @property
    def backlog(self) -> int:
        return sum(path.stat().st_size for path in self._pending if path.exists())

    def poll(self) -> Records | None:
        while (records := next(self._batches, None)) is None:
            if not self._pending and time.monotonic() - self._listed_at >= LISTING_SECONDS:
                self._pending, self._listed_at = deque(self._find_new_files()), time.monotonic()
            if not self._pending:
                self.is_behind = False
                return None
            self._batches = self._read(self._pending.popleft(), self._stats)
        self.is_behind = True
        return _add_gaps(records)

    def close(self) -> None:
        self._batches = iter(())

    def _find_new_files(self) -> list[Path]:
        def is_new(path: Path) -> bool:
            last = self._last_paths.get(_get_exporter_key(path.relative_to(self._directory)))
            is_later = not last or path.name > last.name
            return is_later and bool(ROTATED_FILENAME.fullmatch(path.name))

        return sorted(filter(is_new, self._directory.rglob("nfcapd.*")), key=lambda path: path.name)

    def _read(self, path: Path, stats: ReadStats) -> Iterator[Records]:
        parser, clock = self._parser, self._parser.stitcher.clock
        try:
            yield from parse_with_nfdump(path, parser, stats)
        except FedidsError as error:
            stats.skipped += 1
            stats.record_failed_file(str(path), error)
        stitcher = parser.stitcher  # its clock does not advance on an idle network
        connections = stitcher.advance_time(PERIOD_SECONDS * (stitcher.clock == clock))
        connections = pl.concat([connections, stitcher.get_snapshots()], how="diagonal")
        relative_path = path.relative_to(self._directory)
        self._last_paths[_get_exporter_key(relative_path)] = relative_path
        self.position = LogPosition(head=b"\0".join(map(bytes, self._last_paths.values())))
        yield Records(parser.convert(connections, stats))


def _get_exporter_key(path: Path) -> tuple[str, ...]:
    """Return the directories of `path`, without the dated ones that `nfcapd -S` adds."""
    return tuple(part for part in path.parent.parts if not part.replace("-", "").isdigit())


def _add_gaps(records: Records) -> Records:
    return Records(FlowGapTracker()(records.flows), records.names)
