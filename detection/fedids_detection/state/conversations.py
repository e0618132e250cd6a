"""The tables `conversations`, `contacts` and `peer_rates`: each device's external peers.

Whether a conversation is new, familiar or in the baseline depends on earlier days alone, so it
does not change with the batches in which a day arrives. A running statistic of a conversation is
a column in `schema`, an aggregation in `record` and a rule in `table`.
"""

import polars as pl
from polars import col

from fedids_detection.enrichment.columns import map_distinct
from fedids_detection.enrichment.domains import NAMED_GROUP, get_peer_domain, get_peer_group
from fedids_detection.signals import NEW_PEER_CALLS
from fedids_detection.state.calendar import Day
from fedids_detection.state.table import Table, is_among
from fedids_detection.store import SensorStore
from fedids_detection.times import BASELINE_DAYS, HOUR, LEARNING_DAYS, RETENTION_DAYS

MIN_REPEATED_CALLS = 3  # on its first day; a peer with fewer is a one-off probe
MIN_RATE_PEERS = 3
SURPRISE_FACTOR = 4  # times the calls of the second busiest new peer of the same group
WARMUP_TIME = 12 * HOUR  # after a device appears, during which it meets its regular peers

_NTP, _DNS = (col("udp") & (col("id.resp_p") == port).fill_null(False) for port in (123, 53))
# Pools of time servers and resolvers change by design.
_TRACKED = col("outbound") & (col("tcp") | col("udp")) & ~_NTP & ~_DNS
_IDENTITY = ["device", "peer", "port"]


def count_earlier_days(day: Day) -> pl.Expr:
    return (col("days") & day.earlier).bitwise_count_ones()


class ConversationHistory:
    def __init__(self, store: SensorStore) -> None:
        self.conversations = Table(store, "conversations")
        self.contacts = Table(store, "contacts")
        self.peer_rates = Table(store, "peer_rates")
        self._harmless_keys = pl.Series(dtype=pl.UInt64)
        self._profiled_day: Day | None = None
        self._familiar = pl.DataFrame()

    def set_harmless(self, conversations: pl.DataFrame) -> None:
        """Let `conversations` join the baseline in the usual time, although they had a finding."""
        self._harmless_keys = conversations.select(self.conversations.key).to_series()
        self._profiled_day = None

    def annotate(self, flows: pl.DataFrame, devices: pl.DataFrame, day: Day) -> pl.DataFrame:
        """Add to `flows` their `peer`, and what was known of their conversation before `day`."""
        if day != self._profiled_day:
            self._compute_device_profiles(devices, day)
        domains = pl.lit(map_distinct(flows["name"], get_peer_domain))
        flows = flows.with_columns(
            tracked=_TRACKED,
            peer=pl.coalesce(domains, "network"),
            is_named=_TRACKED & domains.is_not_null(),
            subnet=pl.when("outbound").then("subnet").otherwise(pl.lit("local")),
        ).with_columns(conversation=pl.when("tracked").then(self.conversations.key))

        columns = "conversation", *_IDENTITY, "network", "is_named", "is_own_name", "ts", "end"
        calls = flows[*columns, "failed"].filter(flows["tracked"])
        firsts = calls.filter(col("conversation").is_first_distinct())
        known = self.conversations.frame.filter(is_among("key", firsts["conversation"]))
        if (unknown := firsts.filter(~is_among("conversation", known["key"]))).height:
            known = pl.concat([known, self._create_conversations(unknown, devices, day)])
        answers = (
            calls.filter(~col("failed")).group_by(key="conversation").agg(answer=pl.min("end"))
        )
        facts = (
            known.join(answers, "key", "left")
            .join(self._familiar, ["device", "port"], "left")
            .select(
                *("peer_group", "first_day", "first_seen", "suspect_since"),
                conversation="key",
                inherited_days=col("days") & day.earlier,
                was_new="is_new",
                baseline=self._is_baseline(day),
                familiar=col("familiar") & ~col("is_named"),
                first_answer=pl.min_horizontal("first_answer", "answer"),
            )
        )
        facts = flows[["conversation"]].join(facts, "conversation", "left", maintain_order="left")
        flows = flows.hstack(facts.drop("conversation")).with_columns(
            col("baseline", "familiar").fill_null(False),
            is_new=(col("was_new") & ~col("baseline")).fill_null(False),
            has_answered=(col("first_answer") <= col("end")).fill_null(False),
        )
        # On an unusual port, nameless hosts are counted as one controller that moves.
        is_separate = col("tracked") & (col("is_named") | col("standard_port") | col("familiar"))
        return flows.with_columns(
            channel=pl.when(is_separate).then("peer"),
            required_calls=self._get_required_calls(flows),
        )

    def record(self, flows: pl.DataFrame, is_kept: pl.Series, day: Day) -> None:
        """Add the annotated `flows` that `is_kept` selects to their conversations and contacts."""
        rows = flows.with_columns(
            col("name").fill_null(""),
            is_new="was_new",
            last_seen="end",
            days=pl.lit(day.bit, pl.Int64),
            flow_count=pl.lit(1, pl.Int64),
            first_day_flow_count=(col("opening") & (col("first_day") == day.number)).cast(pl.Int64),
            is_contact=col("outbound") & ~_NTP,
        )
        self.contacts.merge(rows[list(self.contacts.schema)].filter(rows["is_contact"] & is_kept))
        rows = rows.with_columns(col("days") | col("inherited_days"))
        columns = list(self.conversations.schema)
        self.conversations.merge(rows[columns].filter(rows["tracked"] & is_kept))

    def mark_suspect(self, flows: pl.DataFrame, day: Day) -> None:
        """Keep the conversations of `flows`, which are in a finding, out of the baseline."""
        keys = flows.select(self.conversations.key).to_series()
        is_marked = is_among("key", keys.unique()) & ~self._is_baseline(day)
        self.conversations.frame = self.conversations.frame.with_columns(
            col("suspect_since").fill_null(pl.when(is_marked).then(day.number))
        )

    def list_usual_peers(self, device_id: int, day: Day) -> list[str]:
        """Return the peers that `device_id` used before `day`, the most regular first."""
        conversations = self.conversations.frame.filter(device=device_id).filter(
            (~col("is_new") & ~self._is_suspect(day)) | self._is_baseline(day),
            count_earlier_days(day) > 0,
        )
        conversations = conversations.sort(-count_earlier_days(day).cast(pl.Int64), "peer")
        return conversations["peer"].unique(maintain_order=True).to_list()

    def _is_suspect(self, day: Day) -> pl.Expr:
        has_finding = (col("suspect_since") < day.number).fill_null(False)
        return has_finding & ~is_among("key", self._harmless_keys)

    def _is_baseline(self, day: Day) -> pl.Expr:
        return (count_earlier_days(day) >= BASELINE_DAYS) & ~self._is_suspect(day)

    def _compute_device_profiles(self, devices: pl.DataFrame, day: Day) -> None:
        """Find the ports on which each device has nameless peers, and its rates of new peers."""
        answered = (col("first_answer") < day.start).fill_null(False)
        past = self.conversations.frame.filter(count_earlier_days(day) > 0, ~self._is_suspect(day))
        familiar = past.filter(answered, ~col("is_named"), ~col("is_new"))["device", "port"]
        self._familiar = familiar.unique().with_columns(familiar=True)
        devices = devices.select(
            device="id",
            warmup_end=col("first_seen") + WARMUP_TIME,
            day_count=(count_earlier_days(day).cast(pl.Int64) - 1).clip(1),
        )
        rates = (
            past.filter(
                col("first_day_flow_count") >= MIN_REPEATED_CALLS,
                col("first_day").is_between(day.number - RETENTION_DAYS, day.number - 1),
            )
            .join(devices, "device")
            .filter(col("first_seen") >= col("warmup_end"))
            .group_by("device", "peer_group", "day_count", answered=answered)
            .agg(
                peer_count=pl.n_unique("peer"),
                active_days=pl.n_unique("first_day"),
                calls=col("first_day_flow_count").top_k(2).min(),
            )
            .filter(col("peer_count") >= MIN_RATE_PEERS, 3 * col("active_days") >= col("day_count"))
            .with_columns(
                peers_per_day=col("peer_count") / col("day_count"),
                required_calls=(SURPRISE_FACTOR * col("calls")).clip(NEW_PEER_CALLS),
            )
        )
        self.peer_rates.frame = rates.select(*self.peer_rates.schema, self.peer_rates.key)
        self._profiled_day = day

    def _get_required_calls(self, flows: pl.DataFrame) -> pl.Expr:
        """Return the calls that make a new peer surprising; null where any new peer is."""
        rates = self.peer_rates.frame
        if rates.is_empty():
            return pl.lit(None, pl.Int64)
        own_group = flows.select("device", "peer_group", answered=~col("failed"))
        # A device that often meets new domains is a computer, whatever the group of this peer.
        domains = own_group.with_columns(peer_group=pl.lit(NAMED_GROUP), answered=True)
        keys = (rows.select(self.peer_rates.key).to_series() for rows in (own_group, domains))
        return pl.max_horizontal(
            key.replace_strict(rates["key"], rates["required_calls"], default=None) for key in keys
        )

    def _create_conversations(
        self, firsts: pl.DataFrame, devices: pl.DataFrame, day: Day
    ) -> pl.DataFrame:
        """Return a row of `conversations` for each of the first flows `firsts`."""
        has_enough_days = count_earlier_days(day) >= LEARNING_DAYS
        has_baseline = has_enough_days & (col("relearn_until") <= day.number)
        is_past = is_among("device", firsts["device"].unique()) & (count_earlier_days(day) > 0)
        past = self.conversations.frame.filter(is_past)
        # A host whose name the sensor has only now seen, or has missed, is not a new peer.
        parents = (
            firsts["conversation", "device", "network", "port", "is_own_name"]
            .join(self.contacts.frame.filter(is_past), ["device", "network", "port"])
            .filter(~col("is_own_name") | (col("name") == ""))["conversation", *_IDENTITY]
            .join(past, _IDENTITY)
            .sort("is_new", "first_seen", "peer")
            .unique("conversation", keep="first")
            .select("conversation", "is_new", "first_day", "first_answer", "suspect_since", "days")
        )
        met = past.filter("is_named", ~col("is_new"))["device", "peer"].unique()
        domains = firsts.select(pl.when("is_named").then("peer")).to_series()
        groups = map_distinct(domains, get_peer_group)
        rows = (
            firsts.with_columns(peer_group=groups.fill_null(firsts["port"]))
            .join(parents, "conversation", "left")
            .join(met.with_columns(is_met=True), ["device", "peer"], "left")
            .join(devices.select(device="id", has_baseline=has_baseline), "device", "left")
        )
        return rows.with_columns(
            col("is_new").fill_null(col("has_baseline")) & col("is_met").is_null(),
            col("first_day").fill_null(day.number),
            col("days").fill_null(0) & day.earlier,
            pl.when(col("first_answer") < day.start).then("first_answer"),
            pl.when(col("suspect_since") < day.number).then("suspect_since"),
            key="conversation",
            first_seen="ts",
            last_seen="end",
            flow_count=pl.lit(0, pl.Int64),
            first_day_flow_count=pl.lit(0, pl.Int64),
        )[self.conversations.frame.columns]
