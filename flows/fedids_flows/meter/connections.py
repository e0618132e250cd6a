"""Grouping of packets into connections, as Zeek does.

A packet becomes a connection of one packet, and is merged with its predecessors. Until a
connection is reported, its columns are by *side*: side 0 is the endpoint with the lower hash.
"""

import secrets

import numpy as np
import polars as pl
from polars import col

from fedids_flows.meter.frames import SECOND, Buffer, Integers, Mask
from fedids_flows.meter.headers import TCP, UDP, format_addresses, format_macs
from fedids_flows.meter.services import MAX_INSPECTED_PACKETS, ServiceClassifier

FIN, SYN, RST, ACK = 1, 2, 4, 16
# Zeek's inactivity timeouts. The last is for TCP that is closed or has had no answer.
IDLE_TCP, IDLE, IDLE_DNS, LINGER = (seconds * SECOND for seconds in (300, 60, 10, 5))
FIRST_SNAPSHOT, NEXT_SNAPSHOT = 60 * SECOND, 300 * SECOND  # of a connection that stays open
MAX_CONNECTIONS = 100_000  # beyond this, the connections with the earliest deadlines end early
_MAX_SPLIT_PASSES = 32
_SEED = secrets.randbits(63)  # so that nobody can craft connections with equal keys
_COUNTS = {"pkts": pl.lit(1, pl.Int64), "bytes": col("payload_bytes"), "ip_bytes": col("ip_bytes")}
_ENDPOINTS = ("source", "source_port", "destination", "destination_port", "protocol")


class ConnectionTable:
    def __init__(self) -> None:
        self._open, self._packet_count = pl.DataFrame(), 0
        self._ended: list[pl.DataFrame] = []
        self._classifier = ServiceClassifier()

    def add_packets(self, buffer: Buffer, packets: pl.DataFrame) -> pl.DataFrame:
        """Add `packets` from `buffer`, and return the connections that they gave a host name."""
        rows = _convert_packets(packets, self._packet_count)
        self._packet_count += len(packets)
        inactive = []
        if self._open.height:
            is_active = self._open["key"].is_in(rows["key"].implode())
            inactive = [self._open.filter(~is_active)]
            rows = pl.concat([self._open.filter(is_active), rows], how="diagonal", rechunk=True)
        rows = rows.sort("key", "first_time", maintain_order=True)
        first_rows, timeouts = _split_connections(rows)
        rows = rows.with_columns(id=rows["id"].gather(first_rows), timeout=timeouts)
        connections = _merge_rows(rows, first_rows)

        # The counts of the connection up to each row.
        inspected_counts, classified_counts = (
            (totals := values.cumsum()) - (totals - values)[first_rows]
            for values in rows["data_count", "is_classified"].to_numpy().T
        )
        is_inspected = (inspected_counts <= MAX_INSPECTED_PACKETS) & (classified_counts == 0)
        inspected = rows.filter(is_inspected, col("data_count") > 0, col("end").is_not_null())
        results = self._classifier.classify(buffer, inspected["id", "last_time", "offset", "end"])
        connections = connections.join(results, "id", "left", suffix="_new", maintain_order="left")
        connections = connections.with_columns(
            service=pl.coalesce("service_new", "service"),
            is_classified=pl.coalesce("is_classified_new", "is_classified"),
        )
        named = connections.drop_nulls("name")
        connections = connections.drop("name", "service_new", "is_classified_new")

        is_replaced = col("key").eq_missing(col("key").shift(-1))
        next_start = pl.when(is_replaced).then(col("first_time").shift(-1))
        deadline = pl.min_horizontal(col("last_time") + col("timeout"), next_start)
        connections = connections.with_columns(deadline=deadline)
        self._ended.append(connections.filter(is_replaced))
        self._open = pl.concat([*inactive, connections.filter(~is_replaced)], rechunk=True)
        return named

    def pop_ended(self, now: int, with_snapshots: bool) -> pl.DataFrame:
        """Return the connections that ended before `now` and, if asked for, the due snapshots."""
        rows, self._ended = self._ended, []
        if self._open.height:
            if (excess_count := self._open.height - MAX_CONNECTIONS) > 0:
                self._open = self._open.sort("deadline", "id")
            is_ended = (col("deadline") < now) | (pl.int_range(pl.len()) < excess_count)
            rows.append(self._open.filter(is_ended))
            self._open = self._open.filter(~is_ended)
            self._classifier.retain_flows(self._open["id"])
        if with_snapshots and self._open.height:
            is_due = col("last_time") >= col("snapshot_time")
            rows.append(self._open.filter(is_due))
            next_time = pl.when(is_due).then(col("last_time") + NEXT_SNAPSHOT)
            self._open = self._open.with_columns(snapshot_time=next_time.otherwise("snapshot_time"))
        return pl.concat(rows).sort("deadline", "id") if rows else pl.DataFrame()


def format_endpoints(rows: pl.DataFrame, time_column: str) -> pl.DataFrame:
    """Return Zeek's address, port and protocol columns for `rows`, and `time_column` as `ts`."""
    return pl.DataFrame(
        {
            "ts": rows[time_column].to_numpy() / SECOND,
            "id.orig_h": format_addresses(rows["source"]),
            "id.orig_p": rows["source_port"],
            "id.resp_h": format_addresses(rows["destination"]),
            "id.resp_p": rows["destination_port"],
            "proto": rows["protocol"],
        }
    )


def orient_endpoints(is_reversed: pl.Expr) -> list[pl.Expr]:
    """Return expressions that swap source and destination in the rows where `is_reversed`."""
    others = (*_ENDPOINTS[2:4], *_ENDPOINTS[:2])
    pairs = zip(_ENDPOINTS[:4], others, strict=True)
    return [pl.when(is_reversed).then(other).otherwise(name).alias(name) for name, other in pairs]


def format_connections(rows: pl.DataFrame) -> pl.DataFrame:
    """Return Zeek's columns for the connections `rows`, with each end's TCP flags."""
    is_swapped, histories = col("originator"), rows["history"].unique().to_list()
    swapped_history = col("history").replace({text: text.swapcase() for text in histories})
    sides = {"orig": (1, 0), "resp": (0, 1)}
    counts = {
        f"{end}_{name}": pl.when(is_swapped).then(f"{name}_{swapped}").otherwise(f"{name}_{side}")
        for end, (swapped, side) in sides.items()
        for name in (*_COUNTS, "flags")
    }
    columns = rows.select(
        "service",
        duration=(rows["last_time"] - rows["first_time"]).to_numpy() / SECOND,
        history=pl.when(is_swapped).then(swapped_history).otherwise("history"),
        orig_l2_addr=format_macs(rows["mac"]),
        **counts,
    )
    return format_endpoints(rows, "first_time").hstack(columns)


def _convert_packets(packets: pl.DataFrame, first_id: int) -> pl.DataFrame:
    hashes = [
        (packets[end].hash(_SEED) ^ packets[f"{end}_port"].hash(_SEED + 1)).to_numpy()
        for end in ("source", "destination")
    ]
    sides = hashes[0] > hashes[1]
    keys = pl.Series(np.minimum(*hashes)).hash(_SEED).to_numpy() + np.maximum(*hashes)
    flags, protocols = packets["flags"].to_numpy(), packets["protocol"].to_numpy()
    has_data, is_tcp = packets["payload_bytes"].to_numpy() > 0, protocols == TCP
    codes = np.where(is_tcp, flags & (FIN | SYN | RST | ACK) | 8 * has_data, 8 * (protocols == UDP))
    letters = pl.Series(_LETTERS).gather(np.where(is_tcp | (codes > 0), codes + 32 * sides, 64))
    # The capture may have missed the SYN.
    is_reply = (packets["source_port"] < 1024) & (packets["destination_port"] >= 1024)
    is_reversed = is_tcp & np.where(flags & SYN, flags & ACK > 0, is_reply)
    counts = {
        f"{name}_{side}": value * (col("side") == bool(side))
        for name, value in (_COUNTS | {"flags": col("flags") & (FIN | SYN | RST | ACK)}).items()
        for side in (0, 1)
    }
    return packets.with_columns(side=sides, is_reversed=is_reversed).select(
        *orient_endpoints(col("is_reversed")),
        *("protocol", "service", "offset", "end"),
        key=keys + protocols.astype(np.uint64),
        id=pl.int_range(first_id, first_id + len(packets)),
        mac=pl.when("is_reversed").then("next_hop_mac").otherwise("mac"),
        originator=col("side") != col("is_reversed"),
        first_time="time",
        last_time="time",
        snapshot_time=col("time") + FIRST_SNAPSHOT,
        history=letters,
        data_count=has_data.astype(np.int64),
        is_classified=col("service").is_not_null(),
        **counts,
    )


def _get_history_letters(code: int) -> str:
    """Return the letters for `code`, which is TCP's flags with 8 for data and 32 for side 1."""
    letters = "D" * bool(code & 8) + "F" * bool(code & FIN) + "R" * bool(code & RST) or "A"
    letters = ("H" if code & ACK else "S") if code & SYN else letters
    return letters.lower() if code & 32 else letters


_LETTERS = [*map(_get_history_letters, range(64)), ""]


def _split_connections(rows: pl.DataFrame) -> tuple[Integers, Integers]:
    """Return for each of the sorted `rows` its connection's first row, and the timeout after it."""
    names = "key", "flags_0", "flags_1", "first_time", "last_time", "protocol", "destination_port"
    keys, flags_0, flags_1, first_times, last_times, protocols, ports = (
        rows[name].to_numpy() for name in names
    )
    indices, flags = np.arange(len(rows)), flags_0 | flags_1

    def find_latest(is_event: Mask) -> Integers:
        return np.maximum.accumulate(np.where(is_event, indices, -1))

    last_fins = find_latest(flags_0 & FIN > 0), find_latest(flags_1 & FIN > 0)
    last_reset = find_latest(flags & RST > 0)
    last_close = np.maximum(np.minimum(*last_fins), last_reset)
    last_teardown = np.maximum(np.maximum(*last_fins), last_reset)
    last_other = find_latest(flags != SYN)
    is_syn = flags & (SYN | ACK) == SYN
    is_new_key, gaps = keys[1:] != keys[:-1], np.abs(first_times[1:] - last_times[:-1])
    # A SYN after a FIN or RST reuses the ports, unless an earlier SYN already has.
    is_reused = is_syn[1:] & (last_teardown[:-1] >= find_latest(is_syn)[:-1])
    # A timeout depends on where its connection began, and the reverse. Each pass settles at least
    # one more boundary of each key, and ordinary traffic needs three.
    first_rows = find_latest(np.append(True, is_new_key | (gaps > IDLE_TCP)))
    for _ in range(_MAX_SPLIT_PASSES):
        is_lingering = (last_close >= first_rows) | (last_other < first_rows)
        timeouts = np.where(
            protocols == TCP,
            np.where(is_lingering, LINGER, IDLE_TCP),
            np.where(ports[first_rows] == 53, IDLE_DNS, IDLE),
        )
        is_first = is_new_key | (gaps > timeouts[:-1])
        is_first |= is_reused & (last_teardown >= first_rows)[:-1]
        previous, first_rows = first_rows, find_latest(np.append(True, is_first))
        if np.array_equal(previous, first_rows):
            break
    return first_rows, timeouts


def _merge_rows(rows: pl.DataFrame, first_rows: Integers) -> pl.DataFrame:
    merged = rows.group_by(pl.Series("group", first_rows).set_sorted(), maintain_order=True).agg(
        col("key", "id", *_ENDPOINTS, "mac", "originator", "first_time", "snapshot_time").first(),
        col("data_count", *(f"{name}_{side}" for name in _COUNTS for side in (0, 1))).sum(),
        col("flags_0", "flags_1").bitwise_or(),
        col("last_time", "is_classified").max(),
        col("service").first(ignore_nulls=True),
        col("timeout").last(),
        col("history").unique(maintain_order=True).str.join(),
    )
    histories = {text: "".join(dict.fromkeys(text)) for text in merged["history"].unique()}
    return merged.drop("group").with_columns(col("history").replace(histories))
