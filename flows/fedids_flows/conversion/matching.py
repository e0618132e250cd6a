"""Matching of a source's column names to the schema."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from fedids_base.errors import FedidsError
from fedids_flows import schema
from fedids_flows.conversion.dialects import DialectColumn, detect_dialect
from fedids_flows.schema import EXTRA_PREFIX, ColumnMapping

MAX_COLUMNS = 1000
FILENAME_COLUMN = "filename"  # in --column, the file's name, unless the table has such a column

# Each column's aliases, in order of preference. Case, spaces and punctuation are ignored.
# Those whose meaning depends on the tool, such as `Flow Duration`, are in `dialects`.
_ALIASES = {
    "ts": "timestamp start_time stime flow_start datetime time",
    "id.orig_h": "orig_h src_ip source_ip src_addr source_address saddr ip_src ipv4_src_addr src",
    "id.orig_p": "orig_p src_port source_port sport l4_src_port",
    "id.resp_h": "resp_h dst_ip dest_ip destination_ip dst_addr dest_addr destination_address "
    "daddr ip_dst ipv4_dst_addr dst",
    "id.resp_p": "resp_p dst_port dest_port destination_port dport dsport l4_dst_port",
    "proto": "protocol transport",
    "duration": "dur",
    "orig_bytes": "src_bytes source_bytes sbytes bytes_sent",
    "resp_bytes": "dst_bytes dest_bytes destination_bytes dbytes bytes_received bytes_recv",
    "conn_state": "connection_state",
    "orig_pkts": "orig_packets src_pkts src_packets source_packets spkts",
    "resp_pkts": "resp_packets dst_pkts dest_pkts dst_packets destination_packets dpkts",
    "orig_ip_bytes": "src_ip_bytes source_ip_bytes",
    "resp_ip_bytes": "dst_ip_bytes dest_ip_bytes destination_ip_bytes",
    # IoT-23 separates its last three columns with spaces, so they are read as one.
    "label": "tunnel_parents_label_detailed_label labels label_binary binary_label attack_label "
    "is_malicious is_attack malicious attack class",
    "family": "detailed_label det_label label_multiclass multiclass_label attack_type attack_cat "
    "attack_category attack_name attack",
}
_GENERIC_FAMILY_ALIASES = ("category", "type", "class")  # ambiguous without a label column
_LABEL_LIKE = re.compile(
    r"label|attack|malicious|malware|benign|anomal|categor|family|truth|verdict|multiclass"
    r"|intrusion|infected|botnet"
    r"|(^|_)(class|classes|classification|cat|threat|target|outcome|normal|lbl)(_|\d|$)"
    r"|^(y|y_true|y_pred|(sub_?|traffic_)?type|binary|result)(_(code|id|num|enc|encoded))?$"
)
_ROW_INDEX = re.compile(
    r"(unnamed|level|index_level)_\d+|(row_?)?(index|idx|id|no|nr|num)|rows?|row_number|pkseqid|"
)


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Convert `name` to snake case, so that `Tot sum` becomes `tot_sum`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def to_key(name: str) -> str:
    """Return `name` without case, spaces and punctuation, which is how names are compared."""
    return normalize_column_name(name).replace("_", "")


_KEYS = {
    column: [to_key(name) for name in (column, *_ALIASES.get(column, "").split())]
    for column in schema.COLUMN_TYPES | schema.SITE_COLUMNS | schema.LABEL_COLUMNS
}
_KNOWN_KEYS = {key for keys in _KEYS.values() for key in keys}


def count_known_columns(names: Iterable[str], mapping: ColumnMapping) -> int:
    return len(set(map(to_key, names)) & _KNOWN_KEYS.union(map(to_key, mapping or {})))


def match_columns(names: Sequence[str], source: str, mapping: Mapping[str, str]) -> dict[str, int]:
    """Return each schema column's index in `names`, by `mapping`, then dialect, then alias."""
    if len(names) > MAX_COLUMNS:
        raise FedidsError(f"{source} has over {MAX_COLUMNS:,} columns; remove the unneeded ones.")
    keys = [to_key(name) for name in names]
    indices: dict[str, int] = {}

    def match_first(column: str, candidates: Iterable[str]) -> None:
        for key in candidates:
            if column not in indices and key in keys and keys.index(key) not in indices.values():
                indices[column] = keys.index(key)

    for name, column in mapping.items():
        if column not in _KEYS:
            raise FedidsError(f"--column cannot map to {column!r}; use one of {', '.join(_KEYS)}.")
        match_first(column, [to_key(name)])
    dialect = detect_dialect(keys)
    for column, rule in dialect.items():
        match_first(column, map(to_key, rule.source_names.split()))
    for column, candidates in _KEYS.items():
        if column not in dialect or dialect[column].source_names:
            match_first(column, candidates)
    if "label" in indices:
        match_first("family", _GENERIC_FAMILY_ALIASES)
    for name, column in mapping.items():
        if column not in indices and (to_key(name), column) != (FILENAME_COLUMN, "label"):
            raise FedidsError(f"{source} has no column {name!r}", "correct --column.")
    return {column: indices[column] for column in _KEYS if column in indices}


class ColumnLayout(NamedTuple):
    """The role of each column of one header."""

    names: Sequence[str]
    indices: Mapping[str, int]  # of the schema's columns
    measurements: Mapping[str, int]  # the indices of the other columns that can be features
    dialect: Mapping[str, DialectColumn]  # for the columns that matched a dialect's names
    duplicates: Sequence[tuple[int, int]]  # (first index, later index) of each repeated name

    @classmethod
    def from_header(cls, names: Sequence[str], source: str, mapping: Mapping[str, str]) -> Self:
        extras = {old: new for old, new in mapping.items() if new.startswith(EXTRA_PREFIX)}
        mapping = {old: new for old, new in mapping.items() if old not in extras}
        names = [extras.get(name.strip(), name) for name in names]
        indices, keys = match_columns(names, source, mapping), list(map(to_key, names))
        dialect = {
            name: rule
            for name, rule in detect_dialect(keys).items()
            if name in indices and keys[indices[name]] in map(to_key, rule.source_names.split())
        }
        measurements = _find_measurements(names, indices)
        return cls(names, indices, measurements, dialect, _find_duplicates(names))

    @property
    def data_indices(self) -> dict[str, int]:
        """The indices of all matched columns except the label and site columns."""
        excluded = schema.LABEL_COLUMNS | schema.SITE_COLUMNS
        return {**_drop_keys(self.indices, excluded), **self.measurements}

    def drop_columns(self, columns: Collection[str]) -> Self:
        measurements = _drop_keys(self.measurements, columns)
        return self._replace(indices=_drop_keys(self.indices, columns), measurements=measurements)

    def find_unused_names(self) -> list[str]:
        """Return the unmatched column names, except row indices and Zeek's unimportant fields."""
        used = (self.names[i] for i in (*self.indices.values(), *self.measurements.values()))
        ignored = {"tunnel_parents", "ip_proto", *map(normalize_column_name, used)}
        pairs = ((name.strip(), normalize_column_name(name)) for name in self.names)
        return [name for name, key in pairs if key not in ignored and not _ROW_INDEX.fullmatch(key)]


def _drop_keys(indices: Mapping[str, int], columns: Collection[str]) -> dict[str, int]:
    return {name: index for name, index in indices.items() if name not in columns}


def _find_duplicates(names: Sequence[str]) -> list[tuple[int, int]]:
    keys = list(map(normalize_column_name, names))
    return [(keys.index(key), index) for index, key in enumerate(keys) if keys.index(key) != index]


def _find_measurements(names: Sequence[str], indices: Mapping[str, int]) -> dict[str, int]:
    """Return the unmatched `names` that can be features. In a flow log, only extras can."""
    if schema.is_flow_log(indices):
        return {name.lower(): i for i, name in enumerate(names) if name.startswith(EXTRA_PREFIX)}
    measurements: dict[str, int] = {}
    for index, name in enumerate(map(normalize_column_name, names)):
        is_metadata = _LABEL_LIKE.search(name) or _ROW_INDEX.fullmatch(name)
        if not is_metadata and to_key(name) not in _KNOWN_KEYS and index not in indices.values():
            measurements.setdefault(name, index)
    return dict(sorted(measurements.items()))  # so that the file's column order does not matter
