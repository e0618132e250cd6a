"""JSON lines: Zeek's logs, Suricata's events, or a table's rows."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import TableConverter
from fedids_flows.conversion.matching import match_columns, normalize_column_name
from fedids_flows.decoding import count_byte
from fedids_flows.formats.eve import EVENT_TYPE, USED_EVENTS, convert_eve_events
from fedids_flows.formats.zeek_names import NAME_LOG_FIELDS, convert_name_rows, detect_name_log
from fedids_flows.operations import concat_flows
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import FLOW_COLUMNS, NO_NAMES, ColumnMapping, Records

MAX_NESTING = 32
MAX_BLOCK_CELLS = 1 << 22  # records times keys; only records that share few keys reach it
_CONN_COUNTS = {"orig_pkts", "orig_bytes", "resp_bytes"}  # quic.log has a `history` too
_ZEEK_KEYS = {"_path", "uid", "id.orig_h", "id_orig_h"}
# The prefix that syslog puts before an event, such as `Jan  1 00:00:00 gateway suricata[411]: `.
_SYSLOG_PREFIX = re.compile(rb'^[^{"\n#]{8,256}(?=\{\s*"[^\n]*"event_type"\s*:)', re.MULTILINE)

type Record = dict[str, Any]
type RecordsByLine = dict[int, Record]


class JsonParser:
    def __init__(self, source: str, mapping: ColumnMapping):
        self._source, self._mapping = source, mapping or {}
        self._keys: dict[str, None] = {}  # every key seen in a flow, in order
        self._converter: TableConverter | None = None
        self._is_zeek = False
        self._has_syslog_prefix = False

    @classmethod
    def detect(cls, head: bytes, source: str, mapping: ColumnMapping) -> JsonParser | None:
        """Return a parser if `head` is JSON lines. Raise if it is an array or indented JSON."""
        if re.match(rb"\s*(\{\s*\n|\[\s*\{\s*\n|\[[ \t]*\{)", head):
            cause = f"{source} is not JSON with one record per line"
            raise FedidsError(cause, "convert it with `jq -c .`, or an array with `jq -c '.[]'`.")
        parser = cls(source, mapping)
        parser._has_syslog_prefix = bool(_SYSLOG_PREFIX.search(head))
        is_json = parser._has_syslog_prefix or re.search(rb'(?m)^[ \t\x1e]*\{\s*"', head)
        return parser if is_json else None

    def parse(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        if self._has_syslog_prefix:
            block = _strip_syslog_prefixes(block, stats)
        if b'"event_type"' in block and (eve := self._parse_eve_block(block, first_line, stats)):
            return eve
        cells = self._parse_conn_block(block) if self._is_zeek else None
        if self._converter and cells is not None:
            cells = cells.select(self._converter.layout.names)
            lines = range(first_line, first_line + cells.height)
            return Records(self._converter.convert(cells, lines, stats))
        return self._parse_by_line(block, first_line, stats)

    def _parse_eve_block(self, block: bytes, first_line: int, stats: ReadStats) -> Records | None:
        """Parse `block` with polars, or return None unless every line is a valid EVE event."""
        text, line = block.decode(), pl.col("text")
        lines = pl.DataFrame({"text": text.split("\n")}).with_row_index("line", first_line)
        event_type = line.str.extract(r'^\{[^{]*?"event_type": ?"([a-z0-9_]+)"')
        lines = lines.filter(line != "").with_columns(event_type=event_type)
        if lines["event_type"].has_nulls() or not lines["text"].str.ends_with("}").all():
            return None
        used = lines.filter(pl.col("event_type").is_in(USED_EVENTS))
        try:
            for event_text in used.filter(line.str.count_matches(r"[\[{]") > MAX_NESTING)["text"]:
                _decode_record(event_text)
            events = used["text"].str.json_decode(EVENT_TYPE).struct.unnest()
        except ValueError, pl.exceptions.PolarsError:
            return None
        stats.other_records += lines.height - used.height
        return convert_eve_events(events, used["line"].to_list(), self._source, stats)

    def _parse_conn_block(self, block: bytes) -> pl.DataFrame | None:
        """Parse `block` with polars, or return None unless it is flat records of known keys."""
        lines = count_byte(block, "\n")
        if count_byte(block, "{") != lines or count_byte(block, "[") != block.count(b'":['):
            return None
        if lines * len(self._keys) > MAX_BLOCK_CELLS:
            return None
        schema = dict.fromkeys([*self._keys, *FLOW_COLUMNS, "_path"], pl.String)
        try:
            cells = pl.read_ndjson(block, schema=schema)
        except pl.exceptions.PolarsError, OSError, UnicodeError:
            return None
        value_count = sum(cells[key].count() for key in self._keys)
        unread_count = block.count(b'":') - value_count  # explicit nulls, and values of new keys
        if cells.height != lines or (unread_count and unread_count != _count_nulls(block)):
            return None
        is_conn = not cells["conn_state"].has_nulls() and (cells["_path"] == "conn").all()
        return cells if is_conn else None

    def _parse_by_line(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        events: RecordsByLine = {}
        records: RecordsByLine = {}
        name_records: dict[str, RecordsByLine] = {}  # by log
        malformed: list[tuple[int, str]] = []
        for line_number, line in enumerate(block.decode().split("\n"), first_line):
            line = line.strip(" \t\0\x1e").removesuffix(",")
            if line in ("", "[", "]") or line.startswith(("#", "//")):
                continue
            try:
                record = _decode_record(line)
                if "event_type" in record:
                    events[line_number] = _coerce_value(record, EVENT_TYPE)
                elif self._is_flow(record):
                    records[line_number] = record
                else:
                    stats.other_records += 1
                    if log := detect_name_log(record.get("_path"), record):
                        name_records.setdefault(log, {})[line_number] = record
            except ValueError as error:
                malformed.append((line_number, str(error)))
        stats.record_skipped_rows(self._source, malformed)
        tables = [self._convert_flows(records, stats)] if records else []
        names = [self._convert_names(log, rows, stats) for log, rows in name_records.items()]
        if events:
            table = pl.DataFrame(list(events.values()), EVENT_TYPE.to_schema())
            eve = convert_eve_events(table, list(events), self._source, stats)
            tables.append(eve.flows)
            names.append(eve.names)
        return Records(concat_flows(tables), pl.concat([NO_NAMES, *names]))

    def _convert_names(self, log: str, records: RecordsByLine, stats: ReadStats) -> pl.DataFrame:
        rows = records.values()
        cells = {key: [_to_text(row.get(key)) for row in rows] for key in NAME_LOG_FIELDS}
        table = pl.DataFrame(cells, dict.fromkeys(cells, pl.String))
        return convert_name_rows(log, table, list(records), self._source, stats)

    def _is_flow(self, record: Record) -> bool:
        if "_path" in record:
            return normalize_column_name(str(record["_path"])) == "conn"
        if not self._mapping.keys().isdisjoint(record):
            return True
        if "ts" in record or not _ZEEK_KEYS.isdisjoint(record):
            return _has_connection_keys(tuple(record), self._source)
        return bool(record) and not self._is_zeek

    def _convert_flows(self, records: RecordsByLine, stats: ReadStats) -> pl.DataFrame:
        key_count = len(self._keys)
        for keys in dict.fromkeys(map(tuple, records.values())):
            self._keys.update(dict.fromkeys(keys))
        if self._converter is None or len(self._keys) > key_count:
            names = list(self._keys)
            indices = match_columns(names, self._source, self._mapping)
            self._is_zeek = {"uid", "conn_state", "id.orig_h"} <= set(indices)
            if self._is_zeek:  # Zeek omits unset fields, so a missing field is null, not absent
                names = [names[i] for i in indices.values()]
                names += [name for name in FLOW_COLUMNS if name not in {*indices, "flow_gap"}]
            self._converter = TableConverter(names, self._source, self._mapping)
        names, rows = list(self._converter.layout.names), records.values()
        if len(rows) * len(names) > MAX_BLOCK_CELLS:
            cause = f"The records of {self._source} share too few of their {len(names)} keys"
            raise FedidsError(cause, "keep only the keys that are needed.")
        columns = (_to_series([row.get(name) for row in rows]) for name in names)
        cells = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        return self._converter.convert(cells, list(records), stats)


def _count_nulls(block: bytes) -> int:
    return int(pl.Series([block.decode()]).str.count_matches('": ?null[,}]').item())


def _strip_syslog_prefixes(block: bytes, stats: ReadStats) -> bytes:
    """Keep only the event of each line of `block`, and count the lines without one."""
    lines = pl.Series(block.decode().split("\n"))
    events = lines.str.extract(r'^[^{]*(\{\s*".*)')
    stats.other_records += int((events.is_null() & (lines != "")).sum())
    return "\n".join(events.fill_null("").to_list()).encode()


def _coerce_value(value: Any, dtype: Any) -> Any:
    """Return the parts of `value` that fit `dtype`."""
    if isinstance(dtype, pl.Struct) and isinstance(value, dict):
        return {name: _coerce_value(value.get(name), inner) for name, inner in dtype}
    if isinstance(dtype, pl.List) and isinstance(value, list):
        return [_coerce_value(item, dtype.inner) for item in value]
    return None if value is None or dtype != pl.String else _to_text(value)


@lru_cache(maxsize=64)
def _has_connection_keys(keys: tuple[str, ...], source: str) -> bool:
    """Distinguish conn `keys` from other Zeek logs, which have no state and no packet counts."""
    columns = match_columns(keys, source, {}).keys()
    return "conn_state" in columns or ("id.resp_h" in columns and bool(columns & _CONN_COUNTS))


def _decode_record(line: str) -> Record:
    if line.count("{") + line.count("[") > MAX_NESTING:
        brackets = re.findall(r"[][{}]", re.sub(r'"(?:[^"\\]|\\.)*+"?', "", line))
        if max(accumulate(1 if char in "[{" else -1 for char in brackets), default=0) > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
    try:
        record = json.loads(line)
    except ValueError:
        record = None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    if isinstance(record.get("id"), dict):  # as zq and some shippers nest it
        record.update({f"id.{key}": value for key, value in record.pop("id").items()})
    return record


def _to_series(values: Sequence[Any]) -> pl.Series:
    value_types = set(map(type, values)) - {type(None)}
    with suppress(TypeError, OverflowError, UnicodeError):
        for accepted, dtype in (({str}, pl.String), ({int}, pl.Int64), ({int, float}, pl.Float64)):
            if value_types <= accepted:
                return pl.Series(values, dtype=dtype)
    return pl.Series([_to_text(value) for value in values], dtype=pl.String)


def _to_text(value: Any) -> str | None:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return None if value is None else text.encode(errors="replace").decode()
