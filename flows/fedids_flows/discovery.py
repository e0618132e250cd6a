"""Discovery of the files to read."""

import logging
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import Path

from fedids_base.errors import FedidsError, escape_control_characters
from fedids_flows.conversion.converter import NoColumnsError
from fedids_flows.decoding import strip_compression_suffix
from fedids_flows.formats.blocks import STDIN, parse_stream
from fedids_flows.formats.nfcapd import ROTATED_FILENAME
from fedids_flows.formats.zeek_names import NAME_LOGS
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import LABEL_COLUMNS, SITE_COLUMNS, is_flow_log
from fedids_flows.small_logs import read_zeek_head

log = logging.getLogger(__name__)
_MAX_METADATA_BYTES = 1 << 16  # a table that describes a data set is smaller
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|parquet|binetflow)$")
_CAPTURE_SUFFIX = re.compile(r"\.(pcap|pcapng|cap)\d*(\.\w+)?$")
_JSON_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)\b")
_LOG_SUFFIX = re.compile(r"\.(log|labeled|json|jsonl|ndjson)\b")
_CONN_LOG = re.compile(r"conn(\.|[-_]\d)")
_DERIVED_CONN_LOG = re.compile(r"conn[-_](summary|long)")  # these repeat the flows of conn.log
_LOG_NAME = re.compile(
    rf"(?P<prefix>(?:.*[^a-z])?)(?P<type>conn|{'|'.join(NAME_LOGS)})(?![a-z])"
    r"(?P<period>.*?)(\.(log|labeled|json|jsonl|ndjson))*",
    re.IGNORECASE,
)


def find_logs(paths: Sequence[str | Path]) -> list[Path]:
    """Return the files in `paths` and the sorted flow logs in its directories, each only once."""
    unique_logs: dict[Path, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if path != STDIN and not path.exists():
            raise FedidsError(f"{path} does not exist; check the path.")
        if path == STDIN or not path.is_dir():
            logs = [path]
        elif not (logs := _search_directory(path)):
            raise FedidsError(
                f"{path} holds no flow logs; give a directory with Zeek conn logs, Suricata's "
                "eve.json, captures, NetFlow, CSV or Parquet, or name the files."
            )
        for log_path in logs:
            unique_logs.setdefault(log_path.resolve(), log_path)  # zeekctl's `current` is a symlink
    if not unique_logs:
        raise FedidsError("No data path was given; name a file or a directory.")
    return list(unique_logs.values())


def find_name_logs(logs: Iterable[Path]) -> list[Path]:
    """Find the dns, ssl, http and dhcp logs whose nearest conn log, by period, is in `logs`."""
    selected = {(path.parent, *_parse_log_name(path)) for path in logs}
    name_logs = []
    for directory in sorted({parent for parent, log_type, _, _ in selected if log_type == "conn"}):
        names = {path: _parse_log_name(path) for path in sorted(directory.iterdir())}
        conn_periods = defaultdict[str, list[str]](list)
        for log_type, sensor, period in sorted(set(names.values())):
            conn_periods[sensor] += [period] * (log_type == "conn")
        for path, (log_type, sensor, period) in names.items():
            if log_type in NAME_LOGS and _is_primary_file(path):
                nearest = _find_nearest_periods(period, conn_periods[sensor])
                if any((directory, "conn", sensor, other) in selected for other in nearest):
                    name_logs.append(path)
    return name_logs


def get_live_name_log_paths(conn_log: Path) -> list[Path]:
    """Return the name logs' paths beside `conn_log`. Zeek creates each only with its first row."""
    match = _LOG_NAME.fullmatch(name := conn_log.name.removesuffix(".labeled"))
    if not match or match["type"].lower() != "conn":
        return []
    suffix = name[match.end("type") :]
    return [conn_log.with_name(match["prefix"] + log_type + suffix) for log_type in NAME_LOGS]


def is_name_log(path: Path) -> bool:
    return _parse_log_name(path)[0] in NAME_LOGS


def is_conn_log(path: Path) -> bool:
    """Return whether `path` has the name of a conn log, regardless of its content."""
    return bool(_CONN_LOG.search(path.name.lower()))


def _parse_log_name(path: Path) -> tuple[str, str, str]:
    """Return the type, the sensor and the period of a `path` such as lan_conn.10:00-11:00.log.gz.

    The sensor is all that the logs of different types and periods have in common.
    """
    if not (match := _LOG_NAME.fullmatch(strip_compression_suffix(path.name).lower())):
        return "", "", ""
    sensor = match["prefix"] + "/" + re.sub("[^a-z]", "", match["period"])
    return match["type"], sensor, match["period"]


def _find_nearest_periods(period: str, periods: list[str]) -> list[str]:
    """Return those of the sorted `periods` next to `period` that share the longest prefix with it.

    Zeek names an archive by its own first row, so the periods of one hour's logs may differ.
    """
    neighbours = periods[max(0, (index := bisect(periods, period)) - 1) : index + 1]
    matches = {p: map(eq, p + "/", period + "/", strict=False) for p in neighbours}
    lengths = {p: sum(takewhile(bool, matches[p])) for p in neighbours}
    return [other for other in neighbours if lengths[other] == max(lengths.values())]


def _is_primary_file(path: Path) -> bool:
    """Return whether `path` is a file, and not an archive beside its decompressed copy."""
    decompressed = path.parent / strip_compression_suffix(path.name)
    return path.is_file() and (decompressed == path or not decompressed.is_file())


def _walk_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir() and path.resolve() not in visited:
            yield from _walk_files(path, visited)
        elif _is_primary_file(path):
            yield path


def _search_directory(directory: Path) -> list[Path]:
    """Return the logs in `directory`, or else its captures, from which logs usually derive."""
    files = list(_walk_files(directory, set()))
    logs = _drop_metadata_tables(list(filter(_contains_flows, files)))
    return logs or [path for path in files if _CAPTURE_SUFFIX.search(path.name.lower())]


def _drop_metadata_tables(logs: list[Path]) -> list[Path]:
    """Remove from `logs` the small tables that list a data set's features, files or devices."""
    sizes = {path: path.stat().st_size for path in logs}
    csv_paths = (path for path in logs if path.suffix.lower() == ".csv" and len(logs) > 1)
    candidates = [path for path in csv_paths if sizes[path] < _MAX_METADATA_BYTES]
    if candidates and (data_columns := _read_columns(max(logs, key=sizes.__getitem__))):
        for path in candidates:
            columns = _read_columns(path)
            if columns is not None and not is_flow_log(columns) and not columns & data_columns:
                name = escape_control_characters(str(path))
                log.warning("Ignored %s, which shares no column with the data beside it.", name)
                del sizes[path]
    return list(sizes)


def _read_columns(path: Path) -> set[str] | None:
    """Return the data columns of `path`, or None if its first rows do not determine them."""
    stats = ReadStats(quiet=True, ignores_labels=True)
    with suppress(FedidsError):
        try:
            for flows, _ in parse_stream(path, None, stats, block_size=1 << 13):
                if flows.height or stats.skipped or stats.other_records:
                    return {*flows.columns} - {*LABEL_COLUMNS, *SITE_COLUMNS} or None
        except NoColumnsError:
            return set()
    return None


def _contains_flows(path: Path) -> bool:
    name = strip_compression_suffix(path.name).lower()
    if _TABLE_SUFFIX.search(name) or ROTATED_FILENAME.fullmatch(name):
        return True
    if not _LOG_SUFFIX.search(name) or _DERIVED_CONN_LOG.search(name):
        return False
    if (head := read_zeek_head(path)) and head.log_type in ("conn", *NAME_LOGS):
        return head.log_type == "conn"
    # A corrupt or empty conn log is included, so that reading it reports the problem.
    is_conn, stats = is_conn_log(path), ReadStats(quiet=True, ignores_labels=True)
    try:
        for flows, _ in parse_stream(path, None, stats, block_size=1 << 15):
            if flows.height:
                return is_conn or "id.resp_h" in flows.columns
            if stats.skipped or stats.other_records:
                break
    except FedidsError:
        return is_conn
    is_mixed = stats.other_records > 0 and bool(_JSON_SUFFIX.search(name))  # flows may follow
    return is_mixed or (is_conn and (stats.skipped > 0 or not stats.other_records))
