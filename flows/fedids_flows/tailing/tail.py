"""Tailing of a log that is still being written, across rotation, truncation and restarts."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows import decoding
from fedids_flows.decoding import DECOMPRESSION_ERRORS, MAX_LINE_BYTES, count_byte, normalize_text
from fedids_flows.formats.csv_table import MAX_HEADER_LINES
from fedids_flows.formats.registry import Parser, UnknownFormatError, create_parser
from fedids_flows.operations import FlowGapTracker
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import Records
from fedids_flows.tailing import rotation
from fedids_flows.tailing.rotation import HEAD_BYTES, LogPosition, open_log

log = logging.getLogger(__name__)
_COMPRESSION_SECONDS = 10  # an archive that was modified this recently may be incomplete


class LogTailer:
    def __init__(
        self,
        path: Path,
        mapping: Mapping[str, str],
        stats: ReadStats,
        position: LogPosition | None = None,
        warn_if_missing: bool = True,
    ) -> None:
        is_archive = path.suffix.lower() in (*decoding.COMPRESSION_SUFFIXES, ".parquet")
        if is_archive or path.is_dir() or path.is_fifo():
            raise FedidsError(f"{path} cannot be followed; name a live log, such as conn.log.")
        if not path.parent.is_dir():
            raise FedidsError(f"{path.parent} does not exist; check the path.")
        if warn_if_missing and not path.exists():
            log.warning("%s does not exist yet; waiting for it.", path)
        self.path, self.position = path, position or LogPosition()
        self._mapping, self._stats = mapping, stats
        self._file: IO[bytes] | None = None
        self._name = str(path)  # of the open file, which may be an archive
        self._parser: Parser | None = None
        self._format_error: UnknownFormatError | None = None  # reported only on close
        self.is_behind = False  # the last poll left more to read
        self._is_skipping_line = False  # inside a line that is too long
        if header := normalize_text(self.position.header):
            with suppress(FedidsError):
                self._parser = create_parser(header, str(path), mapping)
                self._parser.parse(header, 1, ReadStats(quiet=True, ignores_labels=True))

    @property
    def backlog(self) -> int:
        size = os.fstat(self._file.fileno()).st_size if self._file else 0
        return max(0, size - self.position.offset)

    @property
    def _is_compressed(self) -> bool:
        return isinstance(self._file, BufferedIOBase)

    def poll(self, until: LogPosition | None = None) -> Records | None:
        """Return the next records before `until`, possibly empty, or None if no data is new."""
        self.is_behind = False
        if self._file is None or not (self._is_compressed or self.position.seek_in(self._file)):
            self._reopen_at_position()
        if self._file is None:
            return None
        # Checked before the read, so that no write can fall between the read and the next file.
        is_finished, modified = self._is_superseded(), os.fstat(self._file.fileno()).st_mtime
        if not (limit := self._get_read_limit(until, modified)):
            return None
        content, is_corrupt = self._read(limit)
        self.position.modified = modified
        is_finished = is_corrupt or (is_finished and len(content) < limit)
        self.is_behind = is_finished or len(content) >= limit
        if nul_count := len(content) - len(content.lstrip(b"\0")):  # left by copytruncate
            self.position.advance(content[:nul_count])
            content = content[nul_count:]
        lines = content if is_finished else content[: content.rfind(b"\n") + 1]
        if not lines and len(content) >= MAX_LINE_BYTES:
            if not self._is_skipping_line:
                invalid_line = self.position.line, "it is over 1 MiB long"
                self._stats.record_skipped_rows(str(self.path), [invalid_line])
            self._is_skipping_line = True
            self.position.advance(content)
            return Records.create_empty()
        records = self._parse_or_report(lines) if lines else None
        if is_finished:
            self._open_next_file()
        return records or (Records.create_empty() if is_finished or nul_count else None)

    def close(self) -> None:
        if self._format_error:
            self._stats.record_failed_file(self._name, self._format_error)
        self._format_error = None
        if self._file:
            self._file.close()
        self._file = None

    def _read(self, size: int) -> tuple[bytes, bool]:
        """Return about `size` bytes, and whether the file is corrupt after them."""
        assert self._file
        if not isinstance(self._file, BufferedIOBase):
            return self._file.read(size), False
        content, is_corrupt = decoding.read_until_error(self._file, size)
        try:
            if not is_corrupt and not content.endswith(b"\n"):  # an archive cannot rewind
                content += self._file.readline(MAX_LINE_BYTES)
        except DECOMPRESSION_ERRORS:
            is_corrupt = True
        if is_corrupt:
            self._stats.record_failed_file(self._name, "the archive is corrupt; continuing.")
        return content[: content.rfind(b"\n") + 1] if is_corrupt else content, is_corrupt

    def _get_read_limit(self, until: LogPosition | None, modified: float) -> int:
        """Return how many bytes one read may take without passing `until`."""
        assert self._file
        if until is None:
            return MAX_LINE_BYTES
        contains_end = until.offset and until.seek_in(self._file)
        self._file.seek(self.position.offset)
        if contains_end:
            return min(MAX_LINE_BYTES, max(0, until.offset - self.position.offset))
        return MAX_LINE_BYTES if modified <= until.modified else 0

    def _parse_or_report(self, lines: bytes) -> Records | None:
        self._format_error = None
        try:
            records = self._parse(lines)
        except (FedidsError, pl.exceptions.PolarsError) as error:
            if isinstance(error, UnknownFormatError) and count_byte(lines, "\n") < MAX_HEADER_LINES:
                self._stats.warn_once(f"Waiting for a header in {self._name}.")
                self._format_error = error
                return None
            self._stats.record_failed_file(self._name, error)
            self._stats.skipped += count_byte(lines, "\n")
            records = Records.create_empty()
        self.position.advance(lines)
        return records

    def _parse(self, lines: bytes) -> Records:
        position, text, parser = self.position, normalize_text(lines), self._parser
        if self._is_skipping_line:
            text, self._is_skipping_line = text[text.find(b"\n") :], False
        if not position.offset or not parser:
            try:
                parser = create_parser(text, str(self.path), self._mapping)
            except UnknownFormatError:  # a truncated log continues without its header
                if not parser:
                    raise
        flows, names = parser.parse(text, position.line, self._stats)
        first_lines = lines[: lines.find(b"\n", HEAD_BYTES) + 1 or None]
        if parser is not self._parser:
            self._parser, position.header = parser, first_lines
        elif position.offset == len(position.header) < HEAD_BYTES:
            position.header += first_lines
        return Records(FlowGapTracker()(flows), names)

    def _is_superseded(self) -> bool:
        """Return whether the writer has begun a new file. Until then it may append to this one."""
        assert self._file
        try:
            current = self.path.stat()
        except OSError:
            return self._is_compressed
        is_replaced = not os.path.samestat(current, os.fstat(self._file.fileno()))
        return is_replaced and (current.st_size > 0 or self._is_compressed)

    def _reopen_at_position(self) -> None:
        """Open the file that contains the position: the log, or one of its rotated copies."""
        self.close()
        if self.position.offset:
            for path in [self.path, *rotation.find_log_copies(self.path, self.position.modified)]:
                with suppress(*DECOMPRESSION_ERRORS):
                    self._file, self._name = open_log(path), str(path)
                    if self.position.seek_in(self._file):
                        return
                self.close()
            log.warning("%s was truncated or replaced, and has no copy; continuing.", self.path)
        self._open_next_file()

    def _open_next_file(self) -> None:
        """Open the next file: the oldest archive made since the one just read, or else the log."""
        self.close()
        previous, self._is_skipping_line = self.position, False
        self.position = LogPosition(header=previous.header, modified=previous.modified)
        for path in [*rotation.find_log_archives(self.path, previous.modified), self.path]:
            try:
                self._file, self._name = open_log(path), str(path)
                if not (previous.offset and previous.seek_in(self._file)):
                    self._file.seek(0)
                    return
                if path == self.path:  # replaced by a longer copy of itself, as rsync does
                    self.position = previous
                    return
            except DECOMPRESSION_ERRORS as error:
                with suppress(OSError):  # a missing file is not an error
                    if time.time() - path.stat().st_mtime > _COMPRESSION_SECONDS:
                        self._stats.record_failed_file(str(path), f"Cannot read {path} ({error}).")
            self.close()
