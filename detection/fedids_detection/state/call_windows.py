"""The tables from which conversations get their features: their calls, and recent look-ups."""

import numpy as np
import polars as pl
from polars import col

from fedids_common.features.conversation import (
    CALL_FIELDS,
    MIN_CALLS,
    SCORED_COUNTS,
    WINDOW_SIZE,
    compute_features,
)
from fedids_common.tensors import Array
from fedids_detection.state.table import Table, is_among
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY

MAX_WINDOWS = 200_000
LOOKUP_SECONDS = 3  # at most, between a DNS query and the call that it was for
RECENT_QUERY_COUNT = 16  # of each device; a call that outlasts as many counts as looked up
_CALL_BYTES = 4 * len(CALL_FIELDS)
_DNS = col("port") == "udp/53"
# A local resolver, or a large public one: Google, Cloudflare, Quad9, OpenDNS and their like.
_USUAL_RESOLVER = ~col("outbound") | col("address").str.contains(
    r"^(8\.8\.[48]|1\.1\.1|1\.0\.0|9\.9\.9|149\.112\.112|208\.67\.22[02]|4\.2\.2|77\.88\.8"
    r"|94\.140\.1[45]|114\.114\.11[45]|223\.5\.5|223\.6\.6|119\.29\.29|180\.76\.76)\."
    r"|^(2001:4860:4860|2606:4700:4700|2620:fe|2620:119):"
)
# TLS and HTTP logs name only their own peers, so they cannot show that another peer is unnamed.
_DNS_ANSWER = (col("log") == "dns") & col("answers").is_not_null()
_EVENT = ("device", "end")
_LOOKUP_TIMES = ("last_name", "last_query", "last_usual_query")
# A later piece of a connection is no call, but a capture of replies alone shows only the SYN-ACK.
_IS_CALL = ~col("outage") & (col("opening") | col("history").str.contains("h", literal=True))
_CALL_COLUMNS = (
    *("row", "device", "id.orig_h", "peer", "port", "address", "ts", "end", "days", "duration"),
    *("orig_bytes", "resp_bytes", "failed", "udp", "standard_port", "is_named", "baseline"),
    "id.orig_p",
)


class CallWindows:
    def __init__(self, store: SensorStore) -> None:
        self.windows = Table(store, "call_windows", MAX_WINDOWS)
        self.lookups = Table(store, "device_lookups")
        self._queries = Table(store, "recent_queries")
        self.device_tables = self.lookups, self._queries
        self._flows: list[pl.LazyFrame] = []
        self._answers: list[pl.LazyFrame] = []

    def enqueue_names(self, names: pl.DataFrame) -> None:
        if names.height:
            self._answers.append(names.lazy().filter(_DNS_ANSWER).select(*_EVENT, last_name="end"))

    def enqueue_flows(self, flows: pl.DataFrame, is_attack: Array) -> None:
        self._flows.append(flows.lazy().with_columns(is_attack=pl.Series(is_attack)))

    def update(self) -> pl.DataFrame:
        """Append the calls among the queued, annotated flows to their conversations' windows.

        Return the features after each call that is due a score, with its `row` in those flows.
        """
        flows, answers, self._flows, self._answers = self._flows, self._answers, [], []
        if answers and not flows:
            self._advance_lookups(*answers)
        if not flows or (calls := self._select_calls(flows, answers)).is_empty():
            return pl.DataFrame()
        stored = self.windows.frame.filter(is_among("key", calls["key"].unique()))
        calls = self._join_earlier_calls(calls, stored)
        # The calls of each conversation become adjacent, with the stored ones first.
        stored_values, lengths = _decode_calls(stored)
        keys = np.append(stored["key"].to_numpy().repeat(lengths), calls["key"].to_numpy())
        order = keys.argsort(kind="stable")
        values = np.concatenate([stored_values, _encode_calls(calls)])[order]
        calls = calls.with_columns(
            stop=np.flatnonzero(order >= len(stored_values)) + 1,
            length=col("total_calls").clip(None, WINDOW_SIZE),
        )
        lasts = calls.filter(col("key").ne_missing(col("key").shift(-1)))
        blobs = [values[stop - n : stop].tobytes() for stop, n in lasts["stop", "length"].rows()]
        blob_column = pl.Series("calls", blobs, pl.Binary)
        latest = {"last_source_port": "id.orig_p", "last_start": "ts", "last_seen": "end"}
        self.windows.upsert(lasts.with_columns(blob_column, **latest))
        total = col("total_calls")
        is_due = total.is_in(SCORED_COUNTS) | (total % (WINDOW_SIZE // 2) == 0)
        due = calls.filter(is_due | (col("is_distinct") & (col("distinct_calls") == MIN_CALLS)))
        return _compute_window_features(values, due) if due.height else due

    def compute_stored_features(self) -> pl.DataFrame:
        """Return the features of each stored window, and of its shorter prefixes."""
        values, lengths = _decode_calls(frame := self.windows.frame)
        rows = frame.drop("calls").with_columns(start=lengths.cumsum() - lengths, size=lengths)
        rows = rows.join(pl.DataFrame({"length": SCORED_COUNTS}), how="cross")
        rows = rows.filter(col("length") <= col("size")).sort("key", "length")
        rows = rows.with_columns(stop=col("start") + col("length"))
        return _compute_window_features(values, rows)

    def list_stored_calls(self) -> pl.DataFrame:
        """Return a row of CALL_FIELDS for each stored call, beside its conversation's columns."""
        values, lengths = _decode_calls(frame := self.windows.frame)
        rows = frame.drop("calls")[np.arange(len(frame)).repeat(lengths)]
        return rows.hstack(pl.DataFrame(values, CALL_FIELDS, orient="row").fill_nan(None))

    def _select_calls(self, flows: list[pl.LazyFrame], answers: list[pl.LazyFrame]) -> pl.DataFrame:
        """Return the calls in `flows`, with what their devices' look-ups say about them."""
        rows = pl.concat(flows, how="diagonal_relaxed").with_row_index("row")
        is_candidate = col("tracked") | (_DNS & ~_USUAL_RESOLVER)
        usual_end = pl.when(_USUAL_RESOLVER).then("end")
        calls, queries = pl.collect_all(
            [
                rows.filter(_IS_CALL, is_candidate, ~col("is_attack")).select(_CALL_COLUMNS),
                rows.filter(_DNS).select(*_EVENT, last_query="end", last_usual_query=usual_end),
            ]
        )
        named = rows.drop_nulls("name").filter(~col("is_own_name")).select(*_EVENT, last_name="end")
        timeline = self._advance_lookups(named, queries.lazy(), *answers)
        calls = calls.join_asof(timeline, on="end", by="device", check_sortedness=False)
        calls = calls.with_columns(lookup=self._find_lookups(calls, queries) & ~_DNS)
        has_names, sends_dns, has_resolver = (
            ((col("end") - col(name)).abs() < DAY).fill_null(False) for name in _LOOKUP_TIMES
        )
        # A server that gets all of a device's DNS queries is its resolver.
        return calls.filter(~_DNS | has_resolver).with_columns(
            self.windows.key,
            web_port=col("port").is_in(["tcp/80", "tcp/443", "udp/443"]),
            named="is_named",
            unnamed=~col("is_named") & (has_names | _DNS),
            sends_dns=sends_dns,
        )

    def _find_lookups(self, calls: pl.DataFrame, queries: pl.DataFrame) -> pl.Expr:
        """Return whether a DNS query came just before each of `calls`, and store `queries`."""
        stored = self._queries.frame
        timeline = pl.concat([stored["device", "end"], queries["device", "end"]]).sort("end")
        if queries.height:
            latest = timeline.group_by("device").tail(RECENT_QUERY_COUNT)
            latest = latest.with_columns(position=pl.int_range(pl.len()).over("device"))
            self._queries.frame = latest.select(*self._queries.schema, self._queries.key)
        oldest = col("end").shift(RECENT_QUERY_COUNT - 1).over("device")
        start = pl.min_horizontal(col("ts") + 1, "end")  # a query's flow may end after the start
        times = calls.select("row", "device", "ts", "end", start=start).join_asof(
            timeline.with_columns(oldest=oldest), on="end", by="device", check_sortedness=False
        )
        before = timeline.select("device", start="end", query="end")
        times = times.sort("start").join_asof(
            before, on="start", by="device", check_sortedness=False
        )
        is_found = (col("oldest") > col("start")) | (col("query") >= col("ts") - LOOKUP_SECONDS)
        return pl.lit(times.sort("row").select(is_found.fill_null(False)).to_series())

    def _advance_lookups(self, *events: pl.LazyFrame) -> pl.DataFrame:
        """Return a device's _LOOKUP_TIMES after each of `events`, and store the last ones."""
        stored = self.lookups.frame.lazy().drop("key").with_columns(end=-np.inf)
        timeline = (
            pl.concat([stored, *events], how="diagonal")
            .sort("end", maintain_order=True)
            .with_columns(col(_LOOKUP_TIMES).forward_fill().over("device"))
            .collect()
        )
        latest = timeline.filter(col("device").is_last_distinct())
        self.lookups.frame = latest.select(*self.lookups.schema, self.lookups.key)
        return timeline

    def _join_earlier_calls(self, calls: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
        """Sort `calls` by conversation, and add the columns that depend on the earlier calls."""
        known = self.windows.frame.group_by("device").agg(known_count=pl.len())
        is_new = col("key").is_first_distinct() & ~is_among("key", stored["key"])
        previous = stored.select(
            *("key", "total_calls", "distinct_calls"),
            *("last_source_port", "last_start", "first_lookup"),
            old="days",
        )
        is_first, index = col("key").ne_missing(col("key").shift()), pl.int_range(pl.len())
        position = index - pl.when(is_first).then(index).forward_fill()
        last_start = pl.when(is_first).then(pl.coalesce("last_start", "ts"))
        # A TCP retry or snapshot keeps its source port.
        last_port = pl.when(is_first).then("last_source_port").otherwise(col("id.orig_p").shift())
        is_same_connection = ~col("udp") & (col("id.orig_p") == last_port).fill_null(False)
        return (
            calls.join(known, "device", "left", maintain_order="left")
            .with_columns(
                peer_count=(col("known_count").fill_null(0) + is_new.cum_sum().over("device")).log()
            )
            .join(previous, "key", "left", maintain_order="left")
            .sort("key", maintain_order=True)
            .with_columns(
                col("first_lookup").fill_null(pl.when(is_first).then("lookup").forward_fill()),
                gap=col("ts") - last_start.otherwise(col("ts").shift()),
                total_calls=col("total_calls").fill_null(0) + position + 1,
                days=col("days") | col("old").fill_null(0),
                is_distinct=~is_same_connection,
            )
            .with_columns(
                col("distinct_calls").fill_null(0) + col("is_distinct").cum_sum().over("key")
            )
        )


def _encode_calls(calls: pl.DataFrame) -> Array:
    columns = "gap", "duration", "orig_bytes", "resp_bytes", "failed", "lookup"
    return np.asarray(calls.select(*columns).cast(pl.Float32).to_numpy(order="c"), "<f4")


def _decode_calls(windows: pl.DataFrame) -> tuple[Array, Array]:
    """Return all the calls of `windows`, and the number of calls in each."""
    values = np.frombuffer(b"".join(windows["calls"].to_list()), "<f4")
    lengths = windows["calls"].bin.size().cast(pl.Int64) // _CALL_BYTES
    return values.reshape(-1, len(CALL_FIELDS)), lengths.to_numpy()


def _compute_window_features(values: Array, rows: pl.DataFrame) -> pl.DataFrame:
    """Add to `rows` the features of the `length` calls in `values` before each `stop`."""
    stops, lengths = rows["stop", "length"].to_numpy().T
    indices = (stops - lengths)[:, None] + np.arange(WINDOW_SIZE)
    windows = values.take(indices, 0, mode="clip")
    windows[indices >= stops[:, None]] = np.nan
    return compute_features(windows, rows)
