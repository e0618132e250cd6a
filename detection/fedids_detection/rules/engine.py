"""The rule engine: it keeps `window_events` and `finding_scopes`, and raises findings."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from polars import col

from fedids_common.tensors import Array
from fedids_detection.records import EVIDENCE_COLUMNS, MAX_EVIDENCE_FLOWS, STATES, Flow
from fedids_detection.rules.windows import EventBatch, drop_early_misses, find_firings, hash_keys
from fedids_detection.signals import MIN_POOL_PEERS, SIGNALS, SIGNALS_BY_NUMBER, EventType, Signal
from fedids_detection.state.table import Table, is_among
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, MAX_LATENESS, RETENTION_DAYS

MAX_WINDOW_EVENTS = 300_000
_MATCH_COLUMNS = ("device", "peer", "port", "id.orig_h", "address", "name", "ts", "end", "days")


@dataclass(frozen=True)
class RuleMatch:
    """The rows of one batch that belong to one finding."""

    finding_id: str
    device_id: int
    signal: Signal
    rows: pl.DataFrame  # with the columns _MATCH_COLUMNS
    flows: list[Flow]  # those to keep as evidence
    hits: pl.DataFrame | None = None  # of a new finding: the rows that made the signal fire
    trigger: pl.DataFrame | None = None  # and the last of them, with all its columns


class RuleEngine:
    def __init__(self, store: SensorStore) -> None:
        # Long runs of events outrank short ones, so that noise from many sources evicts little.
        run_length = pl.len().over("family", "device", "port")
        self.events = Table(store, "window_events", MAX_WINDOW_EVENTS, run_length)
        self.scopes = Table(store, "finding_scopes")
        self.verdicts: dict[str, str] = {}  # by finding id
        self._next_event_id = max(self.events.frame["id"], default=0) + 1

    def evaluate(self, rows: pl.DataFrame, event_type: EventType) -> tuple[list[RuleMatch], Array]:
        """Return the matches among `rows`, and which rows they absorbed after being raised.

        The bitmask `suppressed` of `rows` names the signals for which a row is no evidence.
        """
        families, masks = _compile_signals(event_type)
        absorbed = np.zeros(len(rows), bool)
        if rows.is_empty():
            return [], absorbed
        # A lazy query shares subexpressions.
        source = rows.with_columns(rows.lazy().select(**masks).collect(engine="in-memory"))
        hits, misses = source["hits"].to_numpy(), source["misses"].to_numpy()
        ids = pl.int_range(self._next_event_id, self._next_event_id + len(rows))
        source = self.add_event_columns(source.with_columns(id=ids))
        source = source[list(self.events.schema)].rechunk()
        self._next_event_id += len(rows)
        matches = []
        for family, signals in families.items():
            mask = sum(signal.bit for signal in signals)
            is_hit = (hits & mask != 0) & ~absorbed
            is_miss = (misses & mask != 0) & ~absorbed
            if not (is_hit.any() or is_miss.any()):
                continue
            is_stored = (col("family") == family) & ((col("hits") | col("misses")) & mask != 0)
            is_stored &= is_among("device", source["device"].filter(is_hit | is_miss).unique())
            stored = self.events.frame.filter(is_stored).drop("key").rechunk()
            devices = pl.concat([source["device"].filter(is_hit), stored["device"]]).unique()
            if devices.is_empty():
                continue
            is_miss &= source["device"].is_in(devices.implode()).to_numpy()
            indices = np.flatnonzero(np.append(np.ones(len(stored), bool), is_hit | is_miss))
            events = EventBatch(pl.concat([stored, source], rechunk=False), indices, len(stored))
            events.hits &= mask
            events.misses &= mask
            for match, positions in self._match_family(signals, events, rows, len(stored)):
                matches.append(match)
                absorbed[events.indices[positions[events.is_new[positions]]] - len(stored)] = True
            kept = events.get_remaining_rows()
            kept = kept.with_columns(family=pl.lit(family)).with_columns(self.events.key)
            self.events.frame = pl.concat([self.events.frame.filter(~is_stored), kept])
        return matches, absorbed

    def add_event_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        schema = self.events.schema.items()
        return rows.with_columns(
            pl.lit(None, t).alias(name) for name, t in schema if name not in rows
        )

    def expire_events(self, now: float) -> None:
        """Drop the events that no record after the time `now` can have in its window."""
        if self.events.frame.height:
            self.events.frame = self.events.frame.filter(_get_event_expiry() >= now)

    def has_verdict(self, *states: str) -> pl.Expr:
        """Return whether the `finding` of a scope has one of `states`."""
        finding_ids = [key for key, state in self.verdicts.items() if state in states]
        return is_among("finding", pl.Series(finding_ids, dtype=pl.String))

    def get_active_scopes(self) -> pl.DataFrame:
        """Return the scopes that absorb hits, with the idle seconds that end each as `timeout`."""
        is_infected = self.has_verdict("infected")
        is_decided = self.has_verdict(*STATES[1:])
        return self.scopes.frame.filter(~is_decided | (is_infected & ~col("is_wide"))).with_columns(
            timeout=pl.when(is_infected | col("is_wide")).then(DAY).otherwise(RETENTION_DAYS * DAY),
            is_infected=is_infected,
        )

    def _match_family(
        self, signals: list[Signal], events: EventBatch, rows: pl.DataFrame, stored_count: int
    ) -> Iterator[tuple[RuleMatch, Array]]:
        """Yield each match, and the positions that it absorbed from its trigger on."""
        yield from self._extend_findings(signals, events)
        queue: list[tuple[int, int]] = []  # the position of a firing, and its index in `signals`
        for index, signal in enumerate(signals):
            if signal.miss is not None:
                drop_early_misses(signal, events)
            firings = find_firings(signal, events, np.arange(len(events.end)))
            queue += [(position, index) for position in firings.tolist()]
        heapq.heapify(queue)
        scopes: list[dict[str, Any]] = []
        while queue:
            position, index = heapq.heappop(queue)
            signal, span = signals[index], events.get_device_span(position)
            keys = events.get_keys(*signal.key_columns)
            own = span.start + np.flatnonzero(keys[span] == keys[position])
            # An earlier finding may have absorbed some of the hits since this was queued.
            if (firings := find_firings(signal, events, own).tolist()) == [position]:
                is_hit = events.hits[own] & signal.bit != 0
                is_recent = events.end[own] >= events.end[position] - signal.window
                evidence = own[is_hit & is_recent & (own <= position)]
                trigger = events.indices[evidence[events.is_new[evidence]][-1]] - stored_count
                yield _raise_finding(signal, events, evidence, rows.slice(trigger, 1), scopes)
                firings = find_firings(signal, events, own).tolist()
            for later in firings:
                heapq.heappush(queue, (later, index))
        if scopes:
            self.scopes.upsert(pl.DataFrame(scopes, self.scopes.schema))

    def _extend_findings(
        self, signals: list[Signal], events: EventBatch
    ) -> Iterator[tuple[RuleMatch, Array]]:
        """Give each event that is in the scope of a finding to the oldest such finding."""
        family = [signal.number for signal in SIGNALS if signal.family == signals[0].family]
        if not self.scopes.frame["signal"].is_in(family).any():
            return
        scopes = self.get_active_scopes().filter(is_among("signal", family))
        scopes = scopes.sort("raised_at", "finding").with_row_index()
        scopes = scopes.with_columns(pl.min("index").over("finding"))
        owners = np.full(len(events.end), len(scopes))
        for group in scopes.partition_by("compared"):
            columns = group["compared"][0].split()
            keys, event_keys = hash_keys(group, *columns), events.get_keys(*columns)
            order = keys.argsort(kind="stable")  # among equal scopes, the newest has not timed out
            nearest = order[keys[order].searchsorted(event_keys, "right") - 1]
            is_covered = keys[nearest] == event_keys
            first_hits = np.full(len(group), np.inf)
            is_hit = is_covered & (events.hits != 0)
            np.minimum.at(first_hits, nearest[is_hit], events.end[is_hit])
            deadlines = (group["last_seen"] + group["timeout"]).to_numpy()
            is_covered &= np.where(first_hits < np.inf, first_hits <= deadlines, False)[nearest]
            owner = np.where(is_covered, group["index"].to_numpy()[nearest], len(scopes))
            owners = np.minimum(owners, owner)
        covered = np.flatnonzero(owners < len(scopes))
        hits = covered[events.hits[covered] != 0]
        events.hits[covered] = events.misses[covered] = 0
        if not len(hits):
            return
        hits = hits[owners[hits].argsort(kind="stable")]
        indices, starts = np.unique(owners[hits], return_index=True)
        owned, updates = events.get_rows(hits, _MATCH_COLUMNS), []
        findings = scopes["finding", "device", "signal", "evidence_count"][indices].rows()
        for (finding, device, number, count), (start, stop) in zip(
            findings, pairwise([*starts, len(hits)]), strict=True
        ):
            sample = hits[start:stop][: max(0, MAX_EVIDENCE_FLOWS - count)]
            flows = events.get_rows(sample, EVIDENCE_COLUMNS).to_dicts() if len(sample) else []
            rows = owned.slice(start, stop - start)
            updates.append((finding, count + len(flows), rows["end"][-1], rows["days"][-1]))
            match = RuleMatch(finding, device, SIGNALS_BY_NUMBER[number], rows, flows)
            yield match, hits[start:stop]
        changes = pl.DataFrame(updates, ["finding", "count", "end", "day_bit"], orient="row")
        self.scopes.frame = self.scopes.frame.join(changes, "finding", "left").with_columns(
            evidence_count=pl.coalesce("count", "evidence_count"),
            last_seen=pl.max_horizontal("last_seen", "end"),
            days=col("days") | col("day_bit").fill_null(0),
        )[self.scopes.frame.columns]


def _raise_finding(
    signal: Signal,
    events: EventBatch,
    evidence: Array,
    trigger: pl.DataFrame,
    scopes: list[dict[str, Any]],
) -> tuple[RuleMatch, Array]:
    """Absorb the events in the scope of the hits `evidence`, and append that to `scopes`."""
    hits, position = events.get_rows(evidence), evidence[-1]
    span = events.get_device_span(position)
    own_scopes: list[dict[str, Any]] = []
    is_covered = np.zeros(span.stop - span.start, bool)
    for scope in filter(None, (("device", *signal.scope), _get_wide_scope(signal, hits))):
        keys, is_wide = events.get_keys(*scope), bool(own_scopes)
        distinct, firsts = np.unique(keys[evidence], return_index=True)
        is_covered |= np.isin(keys[span], distinct)
        rows = hits[scope][firsts].with_columns(compared=pl.lit(" ".join(scope)), is_wide=is_wide)
        own_scopes += rows.to_dicts()
    covered = span.start + np.flatnonzero(is_covered)
    is_recent = events.end[covered] >= events.end[position] - signal.window
    earlier = covered[(covered < position) & is_recent & (events.hits[covered] & signal.bit != 0)]
    later = covered[(covered >= position) & (events.hits[covered] != 0)]
    events.hits[covered] = events.misses[covered] = 0

    # Half of the evidence is spread over the hits, which leaves room for later flows.
    sample = evidence[:: -(-2 * len(evidence) // MAX_EVIDENCE_FLOWS)]
    sample = np.append(sample, later[1 : 1 + MAX_EVIDENCE_FLOWS - len(sample)])
    flows = events.get_rows(sample, EVIDENCE_COLUMNS).to_dicts()
    last = hits.row(-1, named=True)
    rows = events.get_rows(np.append(earlier, later), _MATCH_COLUMNS)
    subject = last["id.orig_h"], signal.family, *(last[name] for name in signal.scope)
    finding_id = hashlib.sha256(f"{subject} {last['end']:.6f}".encode()).hexdigest()[:16]
    common = {"finding": finding_id, "signal": signal.number, "evidence_count": len(flows)}
    common |= {"raised_at": last["end"], "last_seen": rows["end"][-1], "days": rows["days"][-1]}
    scopes += [row | common | {"position": index} for index, row in enumerate(own_scopes)]
    return RuleMatch(finding_id, last["device"], signal, rows, flows, hits, trigger), later


def _get_wide_scope(signal: Signal, hits: pl.DataFrame) -> tuple[str, ...]:
    """Return the columns of the scope that a finding also has until it gets a verdict."""
    is_calls = signal.family == "calls"
    if is_calls and hits["channel"].has_nulls() and hits["peer"].n_unique() >= MIN_POOL_PEERS:
        return "device", "channel", "port"  # a controller that moves
    is_probing = is_calls and hits["failed"].all() and hits["address"].n_unique() > 2
    if (is_probing or signal.family == "scan") and hits["subnet"].n_unique() == 1:
        return "device", "subnet"  # one scan, of any number of ports
    return ()


@cache
def _compile_signals(event_type: EventType) -> tuple[dict[str, list[Signal]], dict[str, pl.Expr]]:
    """Return the signals of `event_type` by family, and expressions for `hits` and `misses`."""
    families: dict[str, list[Signal]] = defaultdict(list)
    masks = dict.fromkeys(("hits", "misses"), pl.lit(0, pl.Int64))
    for signal in SIGNALS:
        if signal.event_type == event_type:
            families[signal.family].append(signal)
            for name, rule in (("hits", signal.hit), ("misses", signal.miss)):
                if rule is not None:
                    masks[name] += rule.fill_null(False).cast(pl.Int64) * signal.bit
    return families, {name: mask & ~col("suppressed") for name, mask in masks.items()}


@cache
def _get_event_expiry() -> pl.Expr:
    """Return the time after which an event can no longer be in any of its signals' windows."""
    bits = col("hits") | col("misses")
    windows = (
        pl.when(bits & sum(s.bit for s in SIGNALS if s.window == window) != 0).then(window)
        for window in {signal.window for signal in SIGNALS}
    )
    return col("end") + pl.max_horizontal(windows) + MAX_LATENESS
