"""The label of each conversation in some logs, from its recurrence, findings and verdicts."""

from dataclasses import dataclass
from typing import Any, Self

import polars as pl
from polars import col

from fedids_detection.enrichment.columns import REQUIRED_COLUMNS, add_common_columns, classify_peers
from fedids_detection.rules.engine import RuleMatch
from fedids_detection.signals import SIGNALS_BY_NUMBER
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from fedids_flows.schema import BENIGN, MALICIOUS

MAX_BENIGN_FLOWS = 2000  # of one conversation, or a device that redials all day would dominate
MAX_ROUTES = 500_000  # beyond which the least used get no label
_MIN_RECURRING_FLOWS = 3  # over two days, or a third of the device's log
HARMLESS, OPEN, INFECTED = range(3)
_RANKS = {"harmless": HARMLESS, "open": OPEN, "infected": INFECTED, "cleaned": INFECTED}
_FAMILIES = {"scan": "portscan", "port-sweep": "portscan", "flood": "ddos"}  # the rest are c&c

_ROUTE = ["id.orig_h", "address", "port"]  # what a flow shows of its conversation
_CONVERSATION = ["device", "peer", "port"]
_ROUTE_SCHEMA = {"device": pl.Int64, **dict.fromkeys([*_ROUTE, "peer"], pl.String)}
_ROUTE_SCHEMA |= {"tracked": pl.Boolean}
_TOTALS = {"first": pl.Float64, "last": pl.Float64, "flows": pl.Int64}
_FINDING = {"finding": pl.String, "rank": pl.Int64, "since": pl.Float64, "family": pl.String}


class RouteRecorder:
    """Aggregates the flows that a sensor reads into routes, and notes those in findings."""

    def __init__(self) -> None:
        self._parts = [pl.DataFrame(schema=_ROUTE_SCHEMA | _TOTALS)]
        self.suspects: set[tuple[Any, ...]] = set()  # a finding and a conversation

    def record_flows(self, flows: pl.DataFrame, matches: list[RuleMatch]) -> None:
        rows = flows.select(*_ROUTE_SCHEMA, first="ts", last="end", flows=pl.lit(1, pl.Int64))
        self._parts.append(_aggregate_routes(rows))
        if sum(map(len, self._parts)) > 2 * MAX_ROUTES or len(self._parts) > 200:
            routes = self.get_routes().sort("flows", *_ROUTE_SCHEMA, descending=True)
            self._parts = [routes.head(MAX_ROUTES)]
        for match in matches:
            conversations = match.rows[_CONVERSATION].unique().rows()
            self.suspects.update((match.finding_id, *row) for row in conversations)

    def get_routes(self) -> pl.DataFrame:
        return _aggregate_routes(pl.concat(self._parts))


@dataclass(frozen=True)
class PseudoLabeler:
    routes: pl.DataFrame  # each one's label, from when it holds, and the share of flows to keep
    suspects: pl.DataFrame  # each suspect address, and since when

    @classmethod
    def from_sensor_run(
        cls, recorder: RouteRecorder, run_store: SensorStore, site_store: SensorStore | None
    ) -> Self:
        """`run_store` has the findings in these logs, and `site_store` the site's verdicts."""
        routes = recorder.get_routes()
        fresh, stored = _read_findings(run_store), _read_findings(site_store)
        schema = {"finding": pl.String, "device": pl.Int64, "peer": pl.String, "port": pl.String}
        members = pl.DataFrame(sorted(recorder.suspects), schema, orient="row")
        decided = stored.join(routes, _ROUTE).select(*_CONVERSATION, *_FINDING).unique()
        # A finding of this run takes the verdict on any of its conversations.
        verdicts = (
            members.join(decided, _CONVERSATION).group_by("finding").agg(verdict=pl.max("rank"))
        )
        fresh = fresh.join(verdicts, "finding", "left").with_columns(
            rank=pl.coalesce("verdict", "rank")
        )
        linked = members.join(fresh.select(list(_FINDING)).unique(), "finding")
        cases = (
            pl.concat([decided, linked.select(decided.columns)])
            .sort("rank", "since", "family", descending=[True, False, False])
            .unique(_CONVERSATION, keep="first")
        )
        suspects = (
            pl.concat([stored, fresh.select(stored.columns)])
            .filter(col("rank") > HARMLESS)
            .group_by("id.orig_h")
            .agg(suspect_since=pl.min("since"))
        )
        routes = routes.join(cases, _CONVERSATION, "left").join(suspects, "id.orig_h", "left")
        return cls(_label_routes(routes), suspects)

    def label_flows(self, flows: pl.DataFrame, ruled: pl.DataFrame) -> tuple[pl.DataFrame, int]:
        """Label `ruled`, which is `flows` after the label rules, and count the excluded flows."""
        rows = add_common_columns(flows.select(*REQUIRED_COLUMNS, col("^resp_pkts$")))
        rows = rows.join(self.routes, _ROUTE, "left", maintain_order="left")
        rows = rows.join(self.suspects, "id.orig_h", "left", maintain_order="left")
        rows = rows.with_columns(logged=flows["label"], ruled=ruled["label"], known=ruled["family"])
        is_suspect = (col("ts") >= col("suspect_since")).fill_null(False)
        # The time's last digits are uniform, and the same at every reading.
        draw = ((col("ts") * 1e6).cast(pl.UInt64, strict=False) % 9973) / 9973
        is_multicast = classify_peers(rows)["is_multicast"]
        is_chatter = col("private_source") & is_multicast & ~is_suspect  # it has no conversation
        label = (
            pl.when(col("logged").is_not_null() | (col("ruled") == MALICIOUS))
            .then("ruled")
            .when((col("inferred") == MALICIOUS) & (col("ts") >= col("since")))
            .then(pl.lit(MALICIOUS))
            .when(col("ruled").is_not_null() & ((col("inferred") == BENIGN) | ~is_suspect))
            .then("ruled")
            .when(is_chatter | ((col("inferred") == BENIGN) & (draw < col("share"))))
            .then(pl.lit(BENIGN))
        )
        rows = rows.with_columns(label=label)
        family = pl.coalesce("known", pl.when(col("label") == MALICIOUS).then("family"))
        is_excluded = is_suspect & col("label").is_null() & col("inferred").ne_missing(BENIGN)
        excluded_count = rows.select(is_excluded.sum()).item()
        return ruled.with_columns(rows.select("label", family=family)), excluded_count


def get_rank(signal_name: str, state: str) -> int:
    return INFECTED if (state, signal_name) == ("open", "known-bad") else _RANKS[state]


def _aggregate_routes(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by(list(_ROUTE_SCHEMA)).agg(pl.min("first"), pl.max("last"), pl.sum("flows"))


def _label_routes(routes: pl.DataFrame) -> pl.DataFrame:
    # Time servers, resolvers and local peers are distinguished by their port alone.
    conversation = ["device", pl.when("tracked").then("peer"), "port"]
    start, flow_count = pl.min("first").over(conversation), pl.sum("flows").over(conversation)
    device_span = (pl.max("last") - pl.min("first")).over("device")
    is_lasting = pl.max("last").over(conversation) - start >= (device_span / 3).clip(None, 2 * DAY)
    # An infection may have more conversations than were found, so only older ones are trusted.
    is_trusted = (start < pl.min("suspect_since").over("device") - DAY).fill_null(True)
    is_recurring = (flow_count >= _MIN_RECURRING_FLOWS) & is_lasting & is_trusted
    label = (
        pl.when((col("rank") == INFECTED) & (col("port") != "udp/53"))  # its resolver is innocent
        .then(pl.lit(MALICIOUS))
        .when((col("rank") == HARMLESS) | (col("rank").is_null() & is_recurring))
        .then(pl.lit(BENIGN))
    )
    return (
        routes.with_columns(inferred=label, share=MAX_BENIGN_FLOWS / flow_count)
        .sort("rank", "inferred", "share", descending=True, nulls_last=True)
        .unique(_ROUTE, keep="first")  # the most severe, where an address has been several peers
        .select(*_ROUTE, "inferred", "share", "since", "family")
    )


def _read_findings(store: SensorStore | None) -> pl.DataFrame:
    """Return a row for each route of each finding in `store`."""
    sql = """SELECT DISTINCT id, signal, state, first_seen, source, address, port
        FROM findings JOIN finding_peers ON finding = number"""
    rows = []
    for finding, number, state, first_seen, *route in store.query(sql) if store else ():
        rank = get_rank(signal := SIGNALS_BY_NUMBER[number].name, state)
        rows.append((finding, rank, first_seen - 1e-3, _FAMILIES.get(signal, "c&c"), *route))
    return pl.DataFrame(rows, _FINDING | dict.fromkeys(_ROUTE, pl.String), orient="row")
