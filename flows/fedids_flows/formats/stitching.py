"""Stitching of a flow exporter's records into bidirectional connections.

An exporter may write one record per direction, and another every few minutes of a long connection.
Each record's sides are ordered as `a` and `b`, and the records of one connection are merged.
"""

import polars as pl
from polars import col

from fedids_flows.conversion.converter import LINE
from fedids_flows.formats.zeek_terms import ACK, FIN, RST, SYN, derive_conn_state, has_flag

MAX_OPEN_CONNECTIONS = 200_000
# The idle seconds that end a connection: before a new SYN, in TCP, and in other protocols.
SYN_TIMEOUT, TCP_TIMEOUT, NON_TCP_TIMEOUT = 5, 1800, 60
REVERSE_TIMEOUT = 120  # seconds by which one direction's record may follow the other's
MIN_SNAPSHOT_DURATION = 60  # seconds

# Each side's fields, and their column names in the flow table.
_SIDE_COLUMNS = {
    "h": "id.{}_h",
    "p": "id.{}_p",
    "start": "{}_start",
    "pkts": "{}_pkts",
    "ip_bytes": "{}_ip_bytes",
    "flags": "{}_flags",
    "mac": "{}_l2_addr",
}
_CANONICAL_NAMES = {
    (name.format("orig"), name.format("resp")): (f"a_{field}", f"b_{field}")
    for field, name in _SIDE_COLUMNS.items()
}
_IS_TCP = col("proto") == "tcp"


class FlowStitcher:
    def __init__(self) -> None:
        self._open = pl.DataFrame()
        self.clock = 0.0  # the latest `end` of any record

    def add(self, records: pl.DataFrame) -> pl.DataFrame:
        """Add `records`, and return the connections that are now complete.

        `records` has typed flow columns, `end`, and optionally `orig_flags` and `resp_flags`.
        """
        rows = _to_canonical_sides(records).with_columns(
            seen=col("end").cum_max().clip(self.clock), fresh=True
        )
        self.clock = max(self.clock, rows.select(pl.max("seen").fill_null(0)).item())
        rows = _merge_records(pl.concat([self._open, rows], how="diagonal_relaxed"))
        return self._release(rows)

    def advance_time(self, seconds: float) -> pl.DataFrame:
        """Return the connections that are complete after `seconds` more without a record."""
        if self._open.is_empty():
            return pl.DataFrame()
        return self._release(self._open.with_columns(col("seen") - seconds))

    def get_snapshots(self) -> pl.DataFrame:
        """Return the long-lived open connections that have gained a record since the last call."""
        if self._open.is_empty():
            return pl.DataFrame()
        is_long = col("end") - col("ts") >= MIN_SNAPSHOT_DURATION
        long_lived = self._open.filter(_IS_TCP & col("fresh") & is_long)
        self._open = self._open.with_columns(fresh=False)
        return _to_connections(long_lived)

    def flush(self) -> pl.DataFrame:
        """Close and return all open connections."""
        rows, self._open = self._open, self._open.clear()
        return _to_connections(rows) if rows.width else rows

    def _release(self, rows: pl.DataFrame) -> pl.DataFrame:
        both = (col("a_pkts") > 0) & (col("b_pkts") > 0)
        closed, unanswered = pl.lit(False), ~both
        if "a_flags" in rows:
            either = col("a_flags") | col("b_flags")
            both_finished = has_flag(col("a_flags") & col("b_flags"), FIN)
            closed = (both_finished | has_flag(either, RST)).fill_null(False)
            unanswered &= ~has_flag(either, ACK).fill_null(False)
        is_established = _IS_TCP & ~closed & ~unanswered
        timeout = pl.when(is_established).then(TCP_TIMEOUT).otherwise(REVERSE_TIMEOUT)
        complete = (both & closed) | (self.clock - col("seen") > timeout)
        complete |= col("seen").rank("ordinal", descending=True) > MAX_OPEN_CONNECTIONS
        self._open = rows.filter(~complete)
        return _to_connections(rows.filter(complete))


def _to_canonical_sides(records: pl.DataFrame) -> pl.DataFrame:
    """Name the lesser side of `records` `a`, so that both directions have the same key."""
    response_start = pl.when(col("resp_pkts") > 0).then(col("ts") + 1e-6)
    records = records.with_columns(orig_start="ts", resp_start=response_start)
    if "orig_l2_addr" in records and "resp_l2_addr" not in records:
        records = records.with_columns(resp_l2_addr=pl.lit(None, pl.String))
    source, peer = col("id.orig_h"), col("id.resp_h")
    swap = (source > peer) | ((source == peer) & (col("id.orig_p") > col("id.resp_p")))
    return _swap_sides(records, _CANONICAL_NAMES, swap)


def _merge_records(rows: pl.DataFrame) -> pl.DataFrame:
    key = ["a_h", "b_h", "a_p", "b_p", "proto", *{"label", "family"}.intersection(rows.columns)]
    rows = rows.with_columns(key=pl.struct(key).hash()).sort("key", "ts", LINE)
    has_syn = pl.lit(False)
    if "a_flags" in rows:
        has_syn = has_flag(col("a_flags") | col("b_flags"), SYN).fill_null(False)
    tcp_timeout = pl.when(has_syn).then(SYN_TIMEOUT).otherwise(TCP_TIMEOUT)
    timeout = pl.when(_IS_TCP).then(tcp_timeout).otherwise(NON_TCP_TIMEOUT)
    rows = rows.with_columns(until=col("end").cum_max().over("key"))
    is_new_key = pl.any_horizontal(col(key).ne_missing(col(key).shift()))
    is_start = is_new_key | (col("ts") - col("until").shift() > timeout)
    aggregations = {
        "ts": pl.min("ts"),
        **{name: pl.max(name) for name in ("end", "seen", "fresh", LINE)},
        **{f"{side}_start": pl.min(f"{side}_start") for side in "ab"},
        **{f"{side}_flags": col(f"{side}_flags").bitwise_or() for side in "ab"},
        **{f"{side}_{n}": pl.sum(f"{side}_{n}") for side in "ab" for n in ("pkts", "ip_bytes")},
    }
    rows = rows.drop("key", "until").with_columns(group=rows.select(is_start.cum_sum()).to_series())
    firsts = {name: col(name).first(ignore_nulls=True) for name in rows.columns if name != "group"}
    merged = rows.group_by("group").agg(aggregations.get(name, firsts[name]) for name in firsts)
    return merged.drop("group")


def _to_connections(rows: pl.DataFrame) -> pl.DataFrame:
    """Rename the sides of `rows` to originator and responder, and sort by end time like Zeek."""
    names = {canonical: original for original, canonical in _CANONICAL_NAMES.items()}
    rows = _swap_sides(rows, names, _is_b_originator("a_flags" in rows))
    if "orig_flags" in rows:
        rows = rows.with_columns(derive_conn_state(col("resp_pkts") > 0))
    return rows.with_columns(duration=(col("end") - col("ts")).clip(0)).sort("end", LINE)


def _is_b_originator(has_flags: bool) -> pl.Expr:
    """Return whether `b` is the originator, by the first heuristic that distinguishes the sides."""
    a, b = (col(f"{side}_flags") if has_flags else pl.lit(None, pl.Int64) for side in "ab")
    a_sent, b_sent = col("a_pkts") > 0, col("b_pkts") > 0
    # One-way traffic can be a response only if it has an ACK.
    may_answer = ((a_sent & b_sent) | has_flag(a | b, ACK)) & col("proto").is_in(["tcp", "udp"])
    a_serves, b_serves = (col(f"{side}_p") < 1024 for side in "ab")
    heuristics = (
        (has_flag(a, SYN) & ~has_flag(a, ACK), has_flag(b, SYN) & ~has_flag(b, ACK)),
        (b_serves & may_answer, a_serves & may_answer),
        (a_sent, b_sent),
        (has_flag(a, SYN), has_flag(b, SYN)),
        (col("a_start") < col("b_start"), col("b_start") < col("a_start")),
        (col("a_p") > col("b_p"), col("b_p") > col("a_p")),
    )
    return pl.coalesce(*(pl.when(is_a != is_b).then(is_b) for is_a, is_b in heuristics), False)


def _swap_sides(
    rows: pl.DataFrame, names: dict[tuple[str, str], tuple[str, str]], swap: pl.Expr
) -> pl.DataFrame:
    """Rename the column pairs in `names`, and exchange each pair's values where `swap` is true."""
    pairs = {old: new for old, new in names.items() if old[0] in rows}
    rows = rows.with_columns(swap=swap)
    return rows.with_columns(
        pl.when("swap").then(old[1 - i]).otherwise(old[i]).alias(new[i])
        for old, new in pairs.items()
        for i in (0, 1)
    ).drop("swap", *(name for old in pairs for name in old))
