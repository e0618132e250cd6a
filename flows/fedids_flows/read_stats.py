"""Counts of the rows that were read or skipped, and the warnings about them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from fedids_base.errors import escape_control_characters

log = logging.getLogger(__name__)
MAX_PROBLEMS = 10  # more would flood the log
_MAX_LISTED_COLUMNS = 12

type InvalidLines = Sequence[tuple[int, str]]  # (line number, reason)


class RowProblem(NamedTuple):
    file: str
    line: int  # in Parquet, the row number
    reason: str


@dataclass
class ReadStats:
    rows: int = 0  # flows read
    skipped: int = 0  # invalid rows
    other_records: int = 0  # valid records that are not flows, such as DNS queries and alerts
    undecoded_packets: Counter[str] = field(default_factory=Counter)  # by cause
    dropped_packets: int = 0  # by the kernel, because a live capture was too slow
    problems: list[RowProblem] = field(default_factory=list)  # the first MAX_PROBLEMS
    files: list[str] = field(default_factory=list)  # the files that had flows
    dropped: dict[str, tuple[str, str]] = field(default_factory=dict)  # column: (file, reason)
    warnings: dict[str, None] = field(default_factory=dict)
    failed_files: set[str] = field(default_factory=set)  # that a sensor could not read completely
    offset: int = 0  # the bytes read, before decompression
    quiet: bool = False
    ignores_labels: bool = False  # for a sensor, which must not skip a row for an invalid label

    def record_skipped_rows(self, file: str, invalid_lines: InvalidLines) -> None:
        self.skipped += len(invalid_lines)
        self._add_problems([RowProblem(file, *row) for row in sorted(invalid_lines)[:MAX_PROBLEMS]])

    def record_dropped_columns(self, file: str, columns: Sequence[str], reason: str) -> None:
        if new := [name for name in dict.fromkeys(columns) if name not in self.dropped]:
            self.dropped |= dict.fromkeys(new, (file, reason))
            listed, unlisted = new[:_MAX_LISTED_COLUMNS], new[_MAX_LISTED_COLUMNS:]
            suffix = f" and {len(unlisted)} more" if unlisted else ""
            self._log(f"Dropped {', '.join(listed)}{suffix} from {file}: {reason}.")

    def warn_once(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < MAX_PROBLEMS:
            self.warnings[message] = None
            self._log(message)

    def record_failed_file(self, file: str, error: object) -> None:
        """Log `error` unless `file` has failed before, so that reading can continue."""
        if file not in self.failed_files:
            self._log(str(error) if file in str(error) else f"{file}: {error}", logging.ERROR)
        self.failed_files.add(file)

    def move_from(self, other: ReadStats) -> None:
        """Add the counts and problems of `other` to these, and reset them in `other`."""
        self.rows += other.rows
        self.skipped += other.skipped
        self.other_records += other.other_records
        self.undecoded_packets += other.undecoded_packets
        other.undecoded_packets.clear()
        self._add_problems(other.problems)
        for (file, reason), columns in groupby(other.dropped, other.dropped.__getitem__):
            self.record_dropped_columns(file, list(columns), reason)
        for message in other.warnings:
            self.warn_once(message)
        other.rows, other.skipped, other.other_records, other.problems = 0, 0, 0, []

    def _add_problems(self, problems: list[RowProblem]) -> None:
        for problem in problems[: MAX_PROBLEMS - len(self.problems)]:
            self.problems.append(problem)
            self._log(f"Skipped {problem.file}, line {problem.line}: {problem.reason}.")

    def _log(self, message: str, level: int = logging.WARNING) -> None:
        if not self.quiet:
            log.log(level, "%s", escape_control_characters(message))
