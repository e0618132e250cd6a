"""The sensor: it takes batches of records through every stage, and commits the results."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import polars as pl
from polars import col

from fedids_common.conversations.scorer import score_conversations
from fedids_common.features.conversation import HAS_ENOUGH_CALLS
from fedids_detection.cases import repository
from fedids_detection.enrichment import uplink
from fedids_detection.enrichment.columns import NAME_END, enrich_flows, enrich_names
from fedids_detection.enrichment.home_net import HomeNetClassifier, put_lru
from fedids_detection.enrichment.reorder import Batch
from fedids_detection.intel.feed import IntelFeed
from fedids_detection.options import SensorOptions
from fedids_detection.records import hash_spared_finding
from fedids_detection.rules.allowlist import Allowlist
from fedids_detection.rules.engine import RuleEngine, RuleMatch
from fedids_detection.rules.findings import PendingFindings, build_finding, describe_baseline
from fedids_detection.rules.indicators import IndicatorMatcher
from fedids_detection.rules.scores import FlowScorer, add_null_scores, format_scores
from fedids_detection.rules.suppressions import SuppressionMatcher
from fedids_detection.signals import EventType
from fedids_detection.state.calendar import Calendar, Day
from fedids_detection.state.call_windows import CallWindows
from fedids_detection.state.checkpoint import Checkpoint
from fedids_detection.state.conversations import ConversationHistory
from fedids_detection.state.devices import DeviceInventory
from fedids_detection.state.digests import DigestIndex
from fedids_detection.state.edits import apply_edits
from fedids_detection.state.passive_dns import attach_names
from fedids_detection.state.table import Table, is_among
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, HOUR
from fedids_flows.indicators import IndicatorSet
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import Records

COMMIT_SECONDS = 5  # between commits without a new finding
COMMIT_COST_RATIO = 20  # or, if that is longer, this many times the duration of the last commit
MAX_LOGS = 20_000  # finished logs whose row counts are kept
_NO_DEVICE = pl.lit(0, pl.Int64)


@dataclass
class SensorCounts:
    """Totals since this process started, apart from `newest`, `open_cases`, `raised`, `spared`."""

    read: ReadStats = field(default_factory=lambda: ReadStats(ignores_labels=True))
    flows: int = 0
    repeated: int = 0  # flows that were skipped because they had been read before
    flagged: int = 0
    novel: int = 0
    newest: float | None = None  # the end of the latest flow
    backlog: int = 0  # bytes of the followed logs that are yet to be read
    caught_up: bool = False  # with the followed logs
    alerts: Counter[str] = field(default_factory=Counter)  # by signal name
    cases: set[str] = field(default_factory=set)  # that have gained a finding
    open_cases: int = 0
    raised: int = 0  # findings owed to the federation's controllers
    spared: int = 0  # findings that its sightings prevented


class Sensor:
    def __init__(self, store: SensorStore, options: SensorOptions | None = None) -> None:
        self.store, self.options = store, options or SensorOptions()
        self.scorer: FlowScorer | None = None  # without one, the model's signals are silent
        self.write_scores: Callable[[str], object] | None = None  # takes a line for each flow
        self.scores_all = False  # or only the flows whose scores can be evidence
        self.retain: float | None = None  # the seconds after which an inactive case is deleted
        self._retention_hour: float | None = None
        # For training labels: takes each day's annotated flows, and their matches.
        self.on_flows: Callable[[pl.DataFrame, list[RuleMatch]], object] | None = None
        # For training examples: takes the conversations' features as they are computed.
        self.on_features: Callable[[pl.DataFrame], object] | None = None
        self.keeps_calls = False  # whether to fill `call_windows` even without a model
        home_networks = self.options.parse_home_networks()
        self.allowlist = Allowlist.from_files(self.options.allowlists)
        fallback = IndicatorSet() if self.options.skips_bad_feeds else None
        known_bad = IndicatorSet.from_files(self.options.known_bad, home_networks, fallback)

        with store.snapshot():
            self.checkpoint, self._calendar = Checkpoint.load(store), Calendar(store)
            self.inventory = DeviceInventory(store, self.checkpoint)
            self.history, self.engine = ConversationHistory(store), RuleEngine(store)
            self._passive_dns = Table(store, "passive_dns")
            self._calls = CallWindows(store)
        self.home = HomeNetClassifier(home_networks, self.checkpoint.home)
        self._suppressions = SuppressionMatcher(store)
        self.indicators = IndicatorMatcher(known_bad, self.history, self.engine)
        self._digests, self._pending = DigestIndex(store), PendingFindings()
        self._unaided_engine = cache(lambda: RuleEngine(SensorStore(None)))  # ignores sightings
        self._history_tables = [self._passive_dns, self._calls.windows]
        self._history_tables += [self.history.conversations, self.history.contacts]
        self._history_tables += [self.engine.scopes, self.engine.events]
        self.tables = [self.inventory.devices, self.inventory.leases, self.history.peer_rates]
        self.tables += [*self._history_tables, *self._calls.device_tables]
        self.counts = SensorCounts(newest=self.checkpoint.newest)
        self.counts.spared = len(self.checkpoint.spared)
        self.counts.raised = repository.count_findings(store)["confirmed"]
        self._store_version: object = None
        self._next_commit, self._is_dirty = time.monotonic() + COMMIT_SECONDS, False
        self._reload_store()

    def process_batch(self, batch: Batch) -> None:
        """Update the state in memory. Nothing is stored or alerted on before `commit`."""
        self._reload_store()
        flows, names = map(self._digests.drop_duplicates, (batch.flows, batch.names))
        self.counts.flows += len(flows)
        self.counts.repeated += len(batch.flows) - len(flows)
        if flows.height and (self.write_scores or self.scores_all):
            flows = self.scorer.score(flows) if self.scorer else add_null_scores(flows)
            self.counts.flagged += int(flows["flagged"].sum())
            self.counts.novel += int(flows["novel"].sum())
            if self.write_scores:
                self.write_scores(format_scores(flows.sort("sequence")))
        flow_days = _split_by_day(flows.filter("is_unicast") if flows.height else flows)
        name_days, (no_flows, no_names) = _split_by_day(names), _get_empty_tables()
        for day in sorted(flow_days.keys() | name_days.keys()):
            self._process_day(day, flow_days.get(day, no_flows), name_days.get(day, no_names))
        self._update_call_windows()
        for log, position in batch.positions.items():
            if isinstance(position, tuple):
                put_lru(self.checkpoint.row_counts, log, position, MAX_LOGS)
            else:
                self.checkpoint.positions[log] = position
        self._is_dirty |= bool(batch.flows.height or batch.names.height or batch.positions)

    def match_history(self) -> None:
        """Raise a finding for each listed or confirmed host that a device has called earlier."""
        if not (self.indicators.known_bad or self.indicators.intel.controllers):
            return
        if (rows := self.indicators.find_past_contacts(self.inventory.devices.frame)).height:
            day = self._calendar.get_day(int(rows["end"][-1] // DAY))
            matches, _ = self._evaluate(self._add_suppressions(rows, day), "history", day)
            # The device is suspect from now on, however long ago the contact was.
            is_raised = is_among("finding", [match.finding_id for match in matches])
            self.engine.scopes.frame = self.engine.scopes.frame.with_columns(
                raised_at=pl.when(is_raised).then(self.counts.newest).otherwise("raised_at")
            )

    def commit_if_due(self) -> None:
        is_due = self._is_dirty and time.monotonic() >= self._next_commit
        if is_due or self._pending.findings or self._digests.is_full:
            self.commit()

    def commit(self, *, printed: bool = False) -> None:
        """Store the findings, changed rows and log positions in one transaction, or none of them.

        If `printed`, the new findings raise no alert.
        """
        started = time.monotonic()
        # Nothing reads an in-memory store but the summary of a run, which needs the devices alone.
        tables = self.tables if self.store.path else [self.inventory.devices]
        clock = self._calendar.get_clock(int((self.counts.newest or 0) // DAY))
        with self.store.transaction() as db:
            stored = self._pending.save(db, printed, bool(self.store.path))
            self._suppressions.save(db, clock)
            self._delete_expired_cases(db, max(clock, 0))
            for table in tables:
                table.save(db)
            self._digests.save(db)
            self._calendar.save(db)
            self.checkpoint.save(self.store)
            apply_edits(db)
            is_edited = db.execute("DELETE FROM device_edits").rowcount > 0
        for table in tables:
            table.load() if is_edited else table.mark_saved()
        self._digests.mark_saved()
        self._suppressions.unsaved_uses.clear()
        self._pending, self._is_dirty = PendingFindings(), False
        for signal, case_id in stored:
            self.counts.alerts[signal.name] += not printed
            self.counts.raised += signal.name == "confirmed"
            self.counts.cases.add(case_id)
        self.counts.open_cases = repository.count_open_cases(self.store)
        now = time.monotonic()
        self._next_commit = now + max(COMMIT_SECONDS, COMMIT_COST_RATIO * (now - started))

    def _delete_expired_cases(self, db: sqlite3.Connection, clock: float) -> None:
        """Apply `retain` once in each hour of `clock`, which no single record can advance."""
        if not self.retain or self._retention_hour == clock // HOUR:
            return
        self._retention_hour = clock // HOUR
        if finding_ids := repository.delete_expired_cases(db, self.retain, clock):
            # Otherwise new flows would join a deleted finding, and history would raise it again.
            scopes, contacts = self.engine.scopes, self.history.contacts
            deleted = scopes.frame.filter(is_deleted := col("finding").is_in(finding_ids))
            scopes.frame = scopes.frame.filter(~is_deleted)
            is_affected = is_among("device", deleted["device"])
            is_old = col("last_seen") < clock - self.retain
            contacts.frame = contacts.frame.filter(~(is_affected & is_old))

    def _reload_store(self) -> None:
        """Reload after another connection has written, and hourly so that intel expires."""
        version = self.store.query_value("PRAGMA data_version"), time.time() // HOUR
        if version == self._store_version:
            return
        if self.store.query("SELECT 1 FROM device_edits"):
            self.commit()
        is_first, self._store_version = self._store_version is None, version
        with self.store.snapshot():
            sql = "SELECT id, state FROM findings WHERE state != 'open'"
            self.engine.verdicts, intel = self.store.query_dict(sql), IntelFeed.load(self.store)
            self._suppressions.load()
            self.counts.open_cases = repository.count_open_cases(self.store)
        self.history.set_harmless(self._suppressions.frame)
        previous, self.indicators.intel = self.indicators.intel, intel
        if is_first or (intel.controllers and intel != previous):
            self.match_history()

    def _process_day(self, day_number: int, flows: pl.DataFrame, names: pl.DataFrame) -> None:
        times = np.sort(np.append(flows["end"], names["end"]), kind="stable")
        if expired_days := self._calendar.advance(day_number, times):
            self._expire(expired_days)
        day = self._calendar.get_day(day_number)
        flows = self.home.classify_flows(flows)
        if (external := flows.filter(~col("own") & ~col("inside"))).height:
            external = external.with_columns(
                device=_NO_DEVICE, name=pl.lit(None, pl.String), peer="address", failed="silent"
            )
            self._evaluate(self._add_suppressions(external, day), "external", day)

        flows, dhcp = flows.filter("own"), names.filter(log="dhcp")
        if names.height:
            addresses = pl.concat([self.inventory.leases.frame["address"], flows["id.orig_h"]])
            names = self.home.filter_own_names(names.filter(col("log") != "dhcp"), addresses)
        self.inventory.update_leases(flows, names, dhcp, day)
        if dhcp.height:
            self.inventory.record_activity(self.inventory.attach_devices(dhcp), day)
        if names.height:
            names = self.inventory.attach_devices(names)
            self.inventory.record_activity(names, day)
            lookups = names.with_columns(address=pl.lit(None, pl.String), tracked=False)
            indicators = self.indicators.annotate(lookups)["indicator", "known_bad"]
            self._evaluate(self._add_suppressions(names.hstack(indicators), day), "names", day)
        flows = uplink.add_failures(self.checkpoint.uplink, self.inventory.attach_devices(flows))
        self.inventory.record_activity(flows, day)
        flows = attach_names(self._passive_dns, flows.filter(~col("reply")), names, day)
        if self._needs_call_windows():
            self._calls.enqueue_names(names)
        if flows.height:
            self._process_flows(flows, day)

        self.engine.expire_events(self._calendar.get_window_time(day_number))
        for table in self._history_tables:
            table.limit()
        if self.inventory.devices.frame.height > self.inventory.devices.max_rows:
            self._expire(0)

    def _process_flows(self, flows: pl.DataFrame, day: Day) -> None:
        # A time in the future counts as now, or if it is far ahead, only until there is another.
        end, now = flows["end"][-1], time.time()
        times = [min(t, now) for t in (self.counts.newest, end) if t is not None and t <= now + DAY]
        self.counts.newest = self.checkpoint.newest = max(times, default=end)
        devices = self.inventory.devices.frame
        flows = uplink.add_outages(self.checkpoint.uplink, flows, devices)
        flows = self.history.annotate(flows, devices, day).with_columns(common=False)
        flows = self._add_suppressions(self.indicators.annotate(flows), day)
        matches, is_attack = self._evaluate(flows, "flows", day)

        calls = flows.filter(flows["outbound"] & ~flows["baseline"] & ~pl.Series(is_attack))
        if calls.height and "score" not in calls:
            calls = self.scorer.score(calls) if self.scorer else add_null_scores(calls)
        if calls.height and self.indicators.intel.common:
            is_common = self.indicators.intel.match_common(calls)
            self._count_spared(calls.filter(is_common), day)
            calls = calls.with_columns(common=is_common)
        call_matches, is_absorbed = self._evaluate(calls, "calls", day)
        matches += call_matches
        if self._needs_call_windows():
            self._calls.enqueue_flows(flows, is_attack)
            explained = calls["conversation", "end"].filter(is_absorbed)
            matches += self._match_conversations(flows, explained, day)

        # The silent targets of a scan or flood would evict useful rows from the history.
        is_victim = pl.Series(is_attack) & flows["failed"] & flows["indicator"].is_null()
        self.history.record(flows, ~is_victim, day)
        suspects = [m.rows for m in matches if m.signal.family not in ("scan", "flood")]
        if suspects:
            self.history.mark_suspect(pl.concat(suspects), day)
        if self.on_flows:
            self.on_flows(flows, matches)

    def _needs_call_windows(self) -> bool:
        has_model = self.scorer and self.scorer.model.conversation_model
        return bool(has_model or self.keeps_calls or self.on_features)

    def _update_call_windows(self) -> pl.DataFrame:
        if (features := self._calls.update()).height and self.on_features:
            self.on_features(features)
        return features

    def _match_conversations(
        self, flows: pl.DataFrame, explained: pl.DataFrame, day: Day
    ) -> list[RuleMatch]:
        """Score the queued `flows`, apart from the calls that a rule's finding has `explained`."""
        if not (self.scorer and (model := self.scorer.model.conversation_model)):
            return []  # and leave them queued, since one update for all days of a batch is faster
        if (features := self._update_call_windows()).is_empty():
            return []
        candidates = features.filter(~col("baseline"), HAS_ENOUGH_CALLS)
        if candidates.is_empty():
            return []
        if (intel := self.indicators.intel).common:
            is_common = intel.match_common(flows[candidates["row"]])
            candidates = candidates.with_columns(common=is_common.cast(pl.Float32))
        flagged = score_conversations(model, candidates).sort("row")
        rows = flows[flagged["row"]].with_columns(flagged["conversation_score", "features"])
        rows = rows.join(explained, explained.columns, "anti", maintain_order="left")
        return self._evaluate(rows, "conversations", day)[0]

    def _add_suppressions(self, rows: pl.DataFrame, day: Day) -> pl.DataFrame:
        """Add `suppressed`, the bitmask of the signals that a verdict or the allowlist silences."""
        masks = self._suppressions.match(rows, day)
        if self.allowlist:
            masks |= pl.Series(-self.allowlist.match(rows).astype(np.int64))
        days = col("days") if "days" in rows else pl.lit(day.bit, pl.Int64)
        return rows.with_columns(suppressed=masks, days=days)

    def _evaluate(
        self, rows: pl.DataFrame, event_type: EventType, day: Day
    ) -> tuple[list[RuleMatch], np.ndarray]:
        matches, is_absorbed = self.engine.evaluate(rows, event_type)
        for match in matches:
            finding = None
            if match.trigger is not None:
                devices = self.inventory.devices.frame.filter(id=match.device_id).to_dicts()
                baseline = ""
                if devices:
                    day_count = (devices[0]["days"] & day.earlier).bit_count()
                    peers = self.history.list_usual_peers(match.device_id, day)
                    required_calls = match.trigger.row(0, named=True).get("required_calls")
                    baseline = describe_baseline(day_count, peers, required_calls)
                device, known_bad = devices[0] if devices else {}, self.indicators.known_bad
                finding = build_finding(match, device, baseline, self.scorer, known_bad)
            self._pending.add(match, finding)
        return matches, is_absorbed

    def _count_spared(self, common_calls: pl.DataFrame, day: Day) -> None:
        engine = self._unaided_engine()
        for match in engine.evaluate(common_calls, "calls")[0]:
            if match.hits is not None and match.signal.ignores_common_peers:
                subject = " ".join(filter(None, ("calls", *match.hits["channel", "port"].row(-1))))
                self.checkpoint.spared.add(hash_spared_finding(match.device_id, subject))
        engine.expire_events(self._calendar.get_window_time(day.number))
        self.counts.spared = len(self.checkpoint.spared)

    def _expire(self, day_mask: int) -> None:
        self._update_call_windows()
        sql = "SELECT id FROM devices WHERE name NOTNULL UNION SELECT device_id FROM cases"
        kept_ids = {*self.store.query_column(sql), *self._pending.device_ids}
        self.inventory.expire(day_mask, kept_ids)
        has_device = is_among("device", self.inventory.devices.frame["id"]) | (col("device") == 0)
        for table in self._history_tables:
            table.expire(day_mask)
        for table in (*self._history_tables, *self._calls.device_tables):
            table.frame = table.frame.filter(has_device)


def _split_by_day(rows: pl.DataFrame) -> dict[int, pl.DataFrame]:
    """Return the sorted `rows` by their day's number, since baselines are counted in days."""
    days, start = {}, 0
    for length, day in (rows["end"] // DAY).rle().struct.unnest().rows() if rows.height else ():
        days[int(day)], start = rows.slice(start, length), start + length
    return days


@cache
def _get_empty_tables() -> Records:
    """Build them on first use, since polars would start threads in a process that may yet fork."""
    flows, names = Records.create_empty()
    return Records(
        enrich_flows(flows.with_columns(end="ts")), enrich_names(names.with_columns(end=NAME_END))
    )
