"""Shortcuts for archives of many small Zeek logs, where a parser for each file would dominate."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedids_base.errors import FedidsError
from fedids_flows import decoding
from fedids_flows.formats.blocks import BLOCK_BYTES, read_chunks
from fedids_flows.formats.registry import create_parser
from fedids_flows.operations import FlowGapTracker
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ColumnMapping, Records

_HEAD_BYTES, _SMALL_BYTES = 1 << 13, 1 << 20
_HEADER = re.compile(
    rb"#separator \\x09\n(?:#.*\n)*?#path\t(\w+)\n(?:#.*\n)*?#fields\tts\t.*\n(?:#.*\n)*"
)
_TIMESTAMP_LINE = re.compile(rb"^#(?:open|close)\t.*\n", re.MULTILINE)
_ROW_TIME = re.compile(rb"^(\d{1,10}\.\d+)\t", re.MULTILINE)


class ZeekHead(NamedTuple):
    log_type: str
    header: bytes  # without the time at which the log was opened
    times: list[float]  # of the first rows; never empty


def read_zeek_head(path: Path) -> ZeekHead | None:
    """Describe the start of `path` without a parser, if it is a Zeek log in the default layout."""
    with suppress(FedidsError):
        head = next(read_chunks(path, _HEAD_BYTES), b"") if path.is_file() else b""
        if (match := _HEADER.match(head)) and (times := _ROW_TIME.findall(head)):
            header = _TIMESTAMP_LINE.sub(b"", match[0])
            return ZeekHead(match[1].decode(), header, list(map(float, times)))
    return None


class SmallLogReader:
    """Parses each small log together with the next ones that have the same header."""

    def __init__(self, heads: Iterable[tuple[Path, ZeekHead]], mapping: ColumnMapping) -> None:
        """`heads` are in the order in which their logs will be read."""
        self._mapping, self._headers = mapping, {path: head.header for path, head in heads}
        self._unread: dict[bytes, deque[Path]] = defaultdict(deque)
        for path, header in self._headers.items():
            self._unread[header].append(path)
        self._parsed: dict[Path, Records] = {}

    def pop_records(self, path: Path, stats: ReadStats) -> Records | None:
        """Return the records of `path`, or None if it is large or has any fault to report."""
        queue = self._unread[header := self._headers.get(path, b"")]
        if queue and queue[0] == path:
            self._parse_group(header, queue)
        if records := self._parsed.pop(path, None):
            stats.offset += path.stat().st_size
            stats.rows += len(records.flows)
            stats.other_records += len(records.names)
        return records

    def _parse_group(self, header: bytes, queue: deque[Path]) -> None:
        bodies: dict[Path, bytes] = {}
        size = 0
        while queue and size < BLOCK_BYTES and (body := _read_body(queue[0])):
            bodies[queue.popleft()], size = body, size + len(body)
        if not bodies:
            queue.popleft()
            return
        stats = ReadStats(quiet=True, ignores_labels=True)
        block = decoding.normalize_text(b"".join(bodies.values()))
        with suppress(FedidsError):
            parser = create_parser(header, "", self._mapping)
            parser.parse(header, 1, stats)  # apart from the rows, which then need no search for "#"
            flows, names = parser.parse(block, 1, stats)
            if stats.skipped or stats.warnings or stats.dropped:
                return
            counts, start = [decoding.count_byte(body, "\n") for body in bodies.values()], 0
            if sum(counts) != len(flows) + len(names) or (flows.height and names.height):
                return
            flows = FlowGapTracker()(flows)
            for path, count in zip(bodies, counts, strict=True):
                self._parsed[path] = Records(flows.slice(start, count), names.slice(start, count))
                start += count


def _read_body(path: Path) -> bytes | None:
    """Return the rows of the Zeek log `path`, unless it is large, cut off or has more headers."""
    with suppress(FedidsError):
        chunks = read_chunks(path, _SMALL_BYTES)
        content = next(chunks, b"")
        if (match := _HEADER.match(content)) and not next(chunks, b""):
            body, _, footer = content[match.end() :].partition(b"#close\t")
            if body.endswith(b"\n") and b"\n#" not in body and footer.count(b"\n") <= 1:
                return body
    return None
