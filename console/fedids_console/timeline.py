"""Findings and conversations on one time axis. Positions are percentages of its width."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from fedids_console.formatting import format_count, format_time
from fedids_detection.records import Flow, StoredFinding
from fedids_detection.state.queries import Conversation
from fedids_detection.times import DAY, HOUR, RETENTION_DAYS

SECONDS_BEFORE_CASE, SECONDS_AFTER_CASE = 14 * DAY, 3 * DAY
MAX_LABELS = 6


@dataclass(frozen=True)
class Lane:
    peer: str
    port: str
    flow_count: int
    spans: list[tuple[float, float]]  # Each has a position and a width.
    flow_positions: list[float] = field(default_factory=list)
    alert_position: float | None = None
    day_count: int = 0


@dataclass(frozen=True)
class Timeline:
    labels: list[tuple[float, str]]
    suspect: list[Lane]
    usual: list[Lane]
    has_history: bool = True  # Without it, the usual peers may belong to the infection too.


@dataclass(frozen=True)
class _Axis:
    start: float
    end: float

    @classmethod
    def from_times(cls, times: Sequence[float]) -> Self:
        return cls(min(times) // DAY * DAY, (max(times) // DAY + 1) * DAY)

    def to_position(self, ts: float) -> float:
        return round(100 * min(max((ts - self.start) / (self.end - self.start), 0), 1), 2)

    def to_span(self, start: float, end: float) -> tuple[float, float]:
        position = self.to_position(start)
        return position, round(max(self.to_position(end) - position, 0), 2)

    def build_labels(self) -> list[tuple[float, str]]:
        day_count = int(self.end - self.start) // DAY
        step = 6 * HOUR * day_count if day_count <= 2 else DAY * -(-day_count // MAX_LABELS)
        date_pattern = "%-d %b" if day_count < 200 else "%b %Y"
        return [
            (self.to_position(ts), format_time(ts, "%H:%M" if ts % DAY else date_pattern))
            for ts in range(int(self.start), int(self.end), step)
            if self.to_position(ts) < 90  # A later label would overflow.
        ]

    def build_usual_lanes(self, conversations: Sequence[Conversation]) -> list[Lane]:
        """Return a lane for each peer, the busiest first, with a span for each day seen."""
        by_peer, lanes = defaultdict(list), []
        for conversation in conversations:
            by_peer[conversation.peer].append(conversation)
        gap = min(HOUR, (self.end - self.start) / 300)
        for peer, group in by_peer.items():
            starts = _list_day_starts(group, self.start, self.end - 1)
            spans = [self.to_span(start + gap, start + DAY - gap) for start in starts]
            ports = _format_ports(conversation.port for conversation in group)
            flow_count = sum(conversation.flow_count for conversation in group)
            lanes.append(Lane(peer, ports, flow_count, spans, day_count=len(starts)))
        return sorted(lanes, key=lambda lane: -lane.flow_count)

    def build_finding_lane(self, finding: StoredFinding, flows: list[Flow]) -> Lane:
        hosts = {flow["name"] or flow["id.resp_h"] for flow in flows}
        return Lane(
            f"{finding.peer} and others" if len(hosts) > 1 else finding.peer,
            _format_ports(flow["port"] or "" for flow in flows),
            finding.flow_count,
            [self.to_span(finding.first_seen, finding.last_seen)],
            sorted({self.to_position(flow["ts"]) for flow in flows}),
            self.to_position(finding.time),
        )


def build_case_timeline(
    findings: Sequence[StoredFinding], flows: Sequence[Flow], usual: Sequence[Conversation]
) -> Timeline:
    first, last = min(f.first_seen for f in findings), max(f.last_seen for f in findings)
    days = _list_day_starts(usual, first - SECONDS_BEFORE_CASE, last + SECONDS_AFTER_CASE)
    axis = _Axis.from_times([first, last, *days])
    lanes = [
        axis.build_finding_lane(finding, [flow for flow in flows if flow["finding"] == finding.id])
        for finding in findings
    ]
    has_history = axis.start + DAY <= first
    return Timeline(axis.build_labels(), lanes, axis.build_usual_lanes(usual), has_history)


def build_device_timeline(usual: Sequence[Conversation], last_seen: float) -> Timeline:
    days = _list_day_starts(usual, last_seen - RETENTION_DAYS * DAY, last_seen + DAY)
    axis = _Axis.from_times([last_seen, *days])
    return Timeline(axis.build_labels(), [], axis.build_usual_lanes(usual))


def _list_day_starts(conversations: Iterable[Conversation], start: float, end: float) -> list[int]:
    days = {day * DAY for conversation in conversations for day in conversation.days}
    return sorted(day for day in days if start <= day <= end)


def _format_ports(ports: Iterable[str]) -> str:
    distinct = set(ports)
    return format_count(len(distinct), "port") if len(distinct) > 1 else "".join(distinct)
