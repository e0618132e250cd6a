"""From the hits that made a signal fire to a `Finding`, with its explanation in words."""

import sqlite3
from collections import defaultdict
from typing import Any

import polars as pl

from fedids_common.conversations.scorer import explain_conversation
from fedids_detection.cases import repository
from fedids_detection.records import EVIDENCE_COLUMNS, MAX_EVIDENCE_FLOWS, Finding
from fedids_detection.rules.engine import RuleMatch
from fedids_detection.rules.scores import FlowScorer
from fedids_detection.signals import ADVICE, SIGNALS_BY_NUMBER, Signal
from fedids_detection.times import LEARNING_DAYS, format_duration
from fedids_flows.indicators import IndicatorSet

MAX_QUOTED_UIDS = 20
_QUOTED_PEERS = 3
_PEER_COLUMNS = "port", "id.orig_h", "address", "name"


class PendingFindings:
    """The findings and updates that the next commit will store."""

    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        self.device_ids: set[int] = set()
        self._matches: dict[str, list[RuleMatch]] = defaultdict(list)  # by finding id

    def add(self, match: RuleMatch, finding: Finding | None) -> None:
        self._matches[match.finding_id].append(match)
        self.device_ids.add(match.device_id)
        if finding:
            self.findings[finding.id] = finding

    def save(
        self, db: sqlite3.Connection, printed: bool, is_persistent: bool
    ) -> list[tuple[Signal, str]]:
        """Return the signal and case id of each finding that was not stored before.

        Nobody searches a store that is not `is_persistent`, so it gets the first peers alone.
        """
        stored, repeated_ids = [], set()
        for finding in sorted(self.findings.values(), key=lambda finding: finding.time):
            if case_id := repository.insert_finding(db, finding, printed=printed):
                stored.append((SIGNALS_BY_NUMBER[finding.signal], case_id))
            else:
                repeated_ids.add(finding.id)
        for finding_id in self._matches.keys() - repeated_ids:
            matches = self._matches[finding_id]
            rows = pl.concat(match.rows for match in matches)
            peer = "address" if "address" in matches[0].signal.scope else "peer"
            peers = rows.select(pl.coalesce(peer, "name").alias("peer"), *_PEER_COLUMNS)
            if not is_persistent:
                peers = peers.head(MAX_EVIDENCE_FLOWS if finding_id in self.findings else 0)
            last_seen = rows.select(pl.max_horizontal("ts", "end").max()).item()
            flows, peer_rows = [f for m in matches for f in m.flows], peers.unique().iter_rows()
            repository.extend_finding(db, finding_id, len(rows), last_seen, flows, peer_rows)
        return stored


def build_finding(
    match: RuleMatch,
    device: dict[str, Any],
    baseline: str,
    scorer: FlowScorer | None,
    known_bad: IndicatorSet,
) -> Finding:
    """Describe the new finding `match` of `device`, whose past the sentence `baseline` sums up."""
    signal, hits, trigger = match.signal, match.hits, match.trigger
    assert hits is not None
    assert trigger is not None
    is_unscored = signal.event_type == "flows" and "score" not in trigger
    if scorer and is_unscored and trigger["outbound"][0] and not trigger["baseline"][0]:
        trigger = scorer.score(trigger)
    flow = trigger.row(0, named=True)
    is_scored = flow.get("score") is not None or flow.get("novelty") is not None
    is_flagged = bool(scorer and flow.get("flagged"))
    time = max(hits["end"][-1], *hits["ts"].tail(1))
    # A late piece of a connection stands for all of it.
    is_piece = len(hits) == 1 and flow.get("is_new") and not flow["opening"]
    first_seen = flow["first_seen"] if is_piece else hits["ts"].sort()[0]
    listing = known_bad.get_indicator(flow["indicator"]) if signal.name == "known-bad" else None
    unusual = ADVICE[signal.name][0]
    if listing:
        attribution = f", which names it as {listing.family}" if listing.family else ""
        unusual = f"The peer is on the known-bad list {listing.feed}{attribution}."
    features = scorer.explain_flow(trigger) if scorer and is_scored else []
    reason = _format_reason(signal, hits, flow, time - first_seen)
    if signal.name == "conversation" and scorer and scorer.model.conversation_model:
        features = explain_conversation(scorer.model.conversation_model, flow["features"])
        reason += f" {flow['features']['total_calls']:,} times: {'; '.join(features)}"
        flow["score"], is_flagged = flow["conversation_score"], False
    return Finding(
        id=match.finding_id,
        device_id=match.device_id,
        signal=signal.number,
        severity=1 if signal.is_attack or is_flagged else 2,
        time=time,
        first_seen=first_seen,
        flow={name: flow[name] for name in EVIDENCE_COLUMNS},
        alert_flow_count=len(hits),
        alert_host_count=hits["address"].n_unique(),
        uids=hits["uid"].gather_every(-(-len(hits) // MAX_QUOTED_UIDS)).drop_nulls().to_list(),
        indicator=flow["indicator"] if signal.family == "indicator" else None,
        feed=listing.feed if listing else None,
        family=listing.family if listing else None,
        unusual=f"{unusual} {baseline}".strip(),
        reason=f"{flow['id.orig_h']} {reason}.",
        mac=device.get("mac"),
        vendor=device.get("vendor"),
        host_name=device.get("host_name"),
        malware_class=scorer.model.classes[flow["kind"]] if scorer and is_flagged else None,
        score=flow.get("score"),
        novelty=flow.get("novelty"),
        model_version=scorer.model.header.number if scorer else None,
        features=features,
    )


def describe_baseline(day_count: int, peers: list[str], required_calls: int | None) -> str:
    """Sum up a device that was seen on `day_count` earlier days, with the usual `peers`."""
    if day_count < LEARNING_DAYS:
        return "The device is still being learnt, so there is no past to compare with."
    if required_calls:
        return f"It often meets new peers, but seldom calls one {required_calls:,} times in a day."
    if not peers:
        return f"On {day_count} earlier days it called nobody outside, time and DNS apart."
    more = f" and {len(peers) - _QUOTED_PEERS} more" if len(peers) > _QUOTED_PEERS else ""
    return f"On {day_count} earlier days it kept to {', '.join(peers[:_QUOTED_PEERS])}{more}."


def _format_reason(signal: Signal, hits: pl.DataFrame, flow: dict[str, Any], span: float) -> str:
    address, name, host_count = flow["address"], flow["name"], hits["address"].n_unique()
    if signal.event_type == "names":
        peer = name
    elif name:
        peer = f"{name} ({address})"
    else:
        peer = address if host_count == 1 else f"{host_count} hosts, such as {address}"
    proto, _, port = flow["port"].upper().partition("/")
    proto = proto.replace("UNKNOWN_TRANSPORT", "an IP protocol")
    distinct = {"ports": "port", "sources": "id.orig_h", "domains": "peer", "names": "name"}
    # A later snapshot of an open connection replaces the earlier.
    is_weighted = signal.weight is not None
    latest = hits.unique(["ts", "id.orig_p", "address"], keep="last") if is_weighted else hits
    return signal.template.format(
        **{key: hits[column].n_unique() for key, column in distinct.items()},
        port=f"{proto} port {port}" if port else proto,
        peer=peer,
        hosts=host_count,
        domain=flow["peer"],
        examples=" and ".join(map(str, hits["name"].unique(maintain_order=True).head(2))),
        flows=len(hits),
        in_vain=", in vain," if hits["failed"].all() else ",",
        packets=f"{latest['orig_pkts'].sum():,}",
        bytes=f"{float(latest['orig_ip_bytes'].sum()) / 1e6:,.1f} MB",
        span=format_duration(span),
        period=format_duration(hits.select(pl.col("ts").sort().diff().median()).item() or 0),
    )
