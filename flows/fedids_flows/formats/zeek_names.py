"""Zeek's dns, ssl, http and dhcp logs, as rows of the name table."""

from collections.abc import Collection, Sequence

import polars as pl

from fedids_flows.conversion.values import NULL_TOKENS, convert_columns
from fedids_flows.operations import drop_rows
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import NAME_COLUMNS, NO_NAMES

# For each log: the fields that identify it, and the source fields of each name table column.
NAME_LOGS: dict[str, tuple[set[str], dict[str, tuple[str, ...]]]] = {
    "dns": ({"query", "trans_id"}, {"name": ("query",), "answers": ("answers",)}),
    "ssl": ({"server_name"}, {"name": ("server_name",), "answers": ("id.resp_h",)}),
    "http": ({"host", "trans_depth"}, {"name": ("host",), "answers": ("id.resp_h",)}),
    "dhcp": (
        {"mac", "msg_types"},
        {
            "name": ("host_name", "client_fqdn"),
            "id.orig_h": ("assigned_addr", "assigned_ip", "client_addr"),
        },
    ),
}
_NULL_TOKENS = pl.lit(pl.Series([[*NULL_TOKENS, "0.0.0.0"]]))
_FLOW_FIELDS = ("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto")
NAME_LOG_FIELDS = {*_FLOW_FIELDS, "mac", "rcode", "rcode_name"}.union(
    *(fields for _, sources in NAME_LOGS.values() for fields in sources.values())
)


def detect_name_log(path: object, fields: Collection[str]) -> str | None:
    """Identify a name log by its `path` or, since JSON may have none, by its `fields`."""
    if path:
        return str(path) if str(path) in NAME_LOGS else None
    return next((log for log, (keys, _) in NAME_LOGS.items() if keys.issubset(fields)), None)


def convert_name_rows(
    log: str, cells: pl.DataFrame, lines: Sequence[int], source: str, stats: ReadStats
) -> pl.DataFrame:
    """Convert the text `cells` of `log` to name rows, and ignore the rows without a name."""

    def coalesce_fields(*names: str) -> pl.Expr:
        present = (pl.col(name) for name in names if name in cells.columns)
        return pl.coalesce(
            *(pl.when(~c.is_in(_NULL_TOKENS)).then(c) for c in present), pl.lit(None, pl.String)
        )

    sources = {name: (name,) for name in (*_FLOW_FIELDS, "answers", "mac")} | NAME_LOGS[log][1]
    rows = cells.with_columns(coalesce_fields(*sources[name]).alias(name) for name in sources)
    rows, reasons = convert_columns(rows, {name: name for name in (*_FLOW_FIELDS, "mac")})
    stats.record_skipped_rows(source, [(lines[row], reason) for row, reason in reasons.items()])
    # Names are untrusted input, and are printed to a terminal.
    text = pl.col("name").str.strip_chars(" ").str.replace_all(r"\p{C}", "?").str.head(255)
    if log != "dhcp":
        text = text.str.to_lowercase().str.replace(r"\.?(:\d+)?$", "")
    answers = pl.col("answers").str.head(4096).str.strip_chars(" ")
    rcode = coalesce_fields("rcode", "rcode_name")
    rows = drop_rows(rows, reasons).with_columns(
        name=text,
        answers=answers.str.replace_all(", ", ",", literal=True),
        log=pl.lit(log),
        proto=pl.col("proto").fill_null("udp" if log in ("dns", "dhcp") else "tcp"),
        unknown=rcode.eq_missing("NXDOMAIN") | rcode.cast(pl.Float64, strict=False).eq_missing(3),
    )
    rows = rows.drop_nulls(["ts", "id.orig_h", "mac" if log == "dhcp" else "name"])
    return rows.select(list(NAME_COLUMNS))


def convert_mixed_name_rows(
    cells: pl.DataFrame, lines: pl.Series, source: str, stats: ReadStats
) -> pl.DataFrame:
    """Convert `cells` like `convert_name_rows`, with each row's log type in the column `log`."""
    # A DHCP request has the host name, and the acknowledgement has the address.
    cells = cells.with_columns(pl.col("host_name").forward_fill().over("mac"))
    parts = [
        convert_name_rows(log, cells.filter(mask), lines.filter(mask).to_list(), source, stats)
        for log in NAME_LOGS
        if (mask := cells["log"] == log).any()
    ]
    return pl.concat([NO_NAMES, *parts]).sort("ts", maintain_order=True)
