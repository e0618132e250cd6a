"""Reading of a file or a pipe in blocks of whole lines, and their dispatch to a parser."""

import re
import select
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import cast

from fedids_base.errors import FedidsError
from fedids_flows import decoding
from fedids_flows.decoding import MAX_LINE_BYTES, MAX_WINDOW_BYTES
from fedids_flows.formats.csv_table import MAX_HEADER_LINES
from fedids_flows.formats.exporters import StitchingParser
from fedids_flows.formats.packets import parse_capture
from fedids_flows.formats.registry import create_parser
from fedids_flows.meter.pcap import is_capture
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ColumnMapping, Records

STDIN = Path("-")
BLOCK_BYTES = 4 << 20
CAPTURE_BLOCK_BYTES = 24 << 20  # most of a capture is payload, and each batch has a fixed cost
MAX_BLOCK_LINES = 1 << 16  # since a short line takes far more memory than its bytes
_START_OF_DATA = re.compile(rb"\d[,;|\t}]|[,;|\t]\d|#fields")


def get_source_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def parse_stream(
    path: Path, mapping: ColumnMapping, stats: ReadStats, block_size: int | None = None
) -> Generator[Records]:
    """Yield the records in each block of `path`, which holds text or a packet capture."""
    chunks = read_chunks(path, block_size or BLOCK_BYTES, stats)
    # A log that was truncated while its writer had it open begins with NUL bytes.
    first_chunk = next(filter(None, (chunk.lstrip(b"\0") for chunk in chunks)), b"")
    source, chunks = get_source_name(path), chain([first_chunk], chunks)
    if is_capture(first_chunk):
        if path != STDIN and path.is_file():
            chunks = read_chunks(path, block_size or CAPTURE_BLOCK_BYTES, stats)
        yield from parse_capture(chunks, source, stats)
        return
    blocks, head = _iter_text_blocks(chunks, source), b""
    for block in blocks:  # a pipe may deliver a title before the header
        head += block
        if _START_OF_DATA.search(head) or head.count(b"\n") >= MAX_HEADER_LINES:
            break
    if not head.strip() and not (head := next((b for b in blocks if not b.isspace()), b"")):
        return
    parser = create_parser(head, source, mapping)
    numbered_blocks = _add_first_lines(chain([head], blocks))
    if isinstance(parser, StitchingParser):
        yield from parser.parse_file(numbered_blocks, stats)
    else:
        yield from (parser.parse(block, line, stats) for line, block in numbered_blocks)


def _add_first_lines(blocks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield (first line number, block) for `blocks`, divided to at most MAX_BLOCK_LINES each."""
    line_number, line_group = 1, re.compile(rb"(?:.*+\n?){1,%d}+" % MAX_BLOCK_LINES)
    for block in blocks:
        is_long = decoding.count_byte(block, "\n") > MAX_BLOCK_LINES
        for part in line_group.findall(block) if is_long else [block]:
            if part and not part.isspace():
                yield line_number, part
            line_number += decoding.count_byte(part, "\n")


def _iter_text_blocks(chunks: Iterator[bytes], source: str) -> Iterator[bytes]:
    """Regroup `chunks` into whole lines, in the encoding that `Parser.parse` expects."""
    remainder = b""
    for chunk in chunks:
        data = remainder + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # a final CR may precede an LF
        block, remainder = decoding.normalize_text(data[:end]), data[end:]
        if len(remainder) > MAX_LINE_BYTES or _has_long_line(block):
            cause = f"{source} has a line of over {MAX_LINE_BYTES >> 20} MiB"
            raise FedidsError(cause, "give a log with one flow per line.")
        if block:
            yield block
    if remainder:
        yield decoding.normalize_text(remainder)


def _has_long_line(block: bytes) -> bool:
    start = 0
    while len(block) - start > MAX_LINE_BYTES:
        if not (start := block.rfind(b"\n", start, start + MAX_LINE_BYTES + 1) + 1):
            return True
    return False


def read_chunks(path: Path, size: int, stats: ReadStats | None = None) -> Iterator[bytes]:
    with ExitStack() as stack:
        try:
            stdin = cast(BufferedReader, sys.stdin.buffer) if path == STDIN else None
            file = stdin or stack.enter_context(path.open("rb"))
            if archive := decoding.open_compressed(file.peek(), file):
                chunks = _read_archive(stack.enter_context(archive), size, get_source_name(path))
            elif file.seekable():
                chunks = iter(lambda: file.read(size), b"")
            else:
                chunks = iter(lambda: _read_available(file, size), b"")
            for chunk in chunks:
                if stats and file.seekable():
                    stats.offset = file.tell()
                yield chunk
        except OSError as error:
            raise FedidsError(f"Cannot read {get_source_name(path)}: {error.strerror}.") from error


def _read_archive(archive: BufferedReader, size: int, source: str) -> Iterator[bytes]:
    while True:
        chunk, is_corrupt = decoding.read_until_error(archive, size)
        if chunk:
            yield chunk
        if is_corrupt:
            cause = f"{source} is a corrupt or truncated archive, or its window is over"
            raise FedidsError(f"{cause} {MAX_WINDOW_BYTES >> 20} MiB", "copy or compress it again.")
        if not chunk:
            return


def _read_available(pipe: BufferedReader, size: int) -> bytes:
    """Block until `pipe` has data, then read up to `size` bytes while more keeps arriving."""
    data = bytearray(pipe.read1(size))
    for _ in range(100):  # limits the wait on a slow, steady pipe to half a second
        is_ready = 0 < len(data) < size and select.select([pipe], [], [], 0.005)[0]
        if not is_ready or not (chunk := pipe.read1(size)):
            break
        data += chunk
    return bytes(data)
