"""The flow table: one typed row per connection, with Zeek's column names.

A column that the source does not have is absent. A value that the source leaves unset is null.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import polars as pl

FLOW_COLUMNS: dict[str, type[pl.DataType]] = {
    "ts": pl.Float64,  # the flow's start, in seconds since the epoch
    "uid": pl.String,
    "id.orig_h": pl.String,
    "id.orig_p": pl.Int64,
    "id.resp_h": pl.String,
    "id.resp_p": pl.Int64,
    "proto": pl.String,  # lower case
    "service": pl.String,  # lower case; several are sorted and joined by commas
    "duration": pl.Float64,
    "orig_bytes": pl.Int64,
    "resp_bytes": pl.Int64,
    "conn_state": pl.String,  # upper case
    "missed_bytes": pl.Int64,
    "history": pl.String,  # letter case encodes the direction
    "orig_pkts": pl.Int64,
    "orig_ip_bytes": pl.Int64,
    "resp_pkts": pl.Int64,
    "resp_ip_bytes": pl.Int64,
    "flow_gap": pl.Float64,  # seconds since the previous flow, computed before partitioning
}

# Every table has these two. `label` is BENIGN, MALICIOUS, or null for an unlabelled flow.
LABEL_COLUMNS: dict[str, type[pl.DataType]] = {"label": pl.String, "family": pl.String}
BENIGN = "benign"
MALICIOUS = "malicious"

# A flow log keeps the columns with this prefix, so that a model can use them as features.
EXTRA_PREFIX = "extra_"

# In a table of several sources: the space-separated columns that each row's source lacks.
ABSENT_COLUMNS = "absent_columns"
COLUMN_TYPES = FLOW_COLUMNS | {ABSENT_COLUMNS: pl.String}

# Columns that describe the site. Only the sensor receives them, so no model can learn them.
SITE_COLUMNS: dict[str, type[pl.DataType]] = {
    "local_orig": pl.Boolean,
    "local_resp": pl.Boolean,
    "orig_l2_addr": pl.String,
}

# The name table: one row for each time that `id.orig_h` used a host name, leased an address,
# or asked by ARP for an unused one.
NAME_COLUMNS: dict[str, type[pl.DataType]] = {
    **{name: FLOW_COLUMNS[name] for name in list(FLOW_COLUMNS)[:7]},
    "log": pl.String,  # dns, ssl, http, dhcp or arp
    "name": pl.String,  # lower case, except in dhcp, where it is the client's host name
    "answers": pl.String,  # the comma-separated addresses that the name resolved to
    "unknown": pl.Boolean,  # the DNS response was NXDOMAIN
    "mac": pl.String,
}

NO_NAMES = pl.DataFrame(schema=NAME_COLUMNS)

type ColumnMapping = Mapping[str, str] | None  # --column: source column to schema column


class Records(NamedTuple):
    """The flows and name rows of one block of a log. A table with no rows may lack columns."""

    flows: pl.DataFrame
    names: pl.DataFrame = NO_NAMES

    @classmethod
    def create_empty(cls) -> Self:
        return cls(pl.DataFrame(schema=FLOW_COLUMNS))


def is_flow_log(columns: Iterable[str]) -> bool:
    """Return whether `columns` belong to a flow log, not to a numeric table such as CICIoT2023."""
    present = set(columns)
    return "conn_state" in present or {"id.orig_h", "id.resp_h"} <= present


def get_numeric_columns(flows: pl.DataFrame) -> list[str]:
    """Return the columns of `flows` that can be raw features, which excludes labels and times."""
    skip = {"ts", "flow_gap", *LABEL_COLUMNS}
    return [name for name, dtype in flows.schema.items() if dtype.is_numeric() and name not in skip]
