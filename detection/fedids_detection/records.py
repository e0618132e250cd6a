"""Typed rows of the case tables. Times are epoch seconds."""

import hashlib
import sqlite3
from dataclasses import dataclass
from typing import Any

from fedids_detection.signals import ADVICE, SIGNALS_BY_NUMBER

# A case has the first of these states that any of its findings has.
STATES = ("open", "infected", "cleaned", "harmless")
MAX_EVIDENCE_FLOWS = 100
EVIDENCE_COLUMNS = (
    *("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "service"),
    *("duration", "orig_bytes", "resp_bytes", "conn_state", "history", "orig_pkts", "resp_pkts"),
    *("orig_ip_bytes", "name", "peer", "port", "failed"),
)

type Flow = dict[str, Any]  # has the keys EVIDENCE_COLUMNS
type Scope = sqlite3.Row  # a `peer` and `port` of a finding, which is the unit of a suppression


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A finding when it is raised. Each field but `flow` is a column of `findings`."""

    id: str
    device_id: int  # 0 if the sources are forged
    signal: int
    severity: int
    time: float  # when the evidence was complete
    first_seen: float
    flow: Flow  # the one that completed the evidence
    alert_flow_count: int
    alert_host_count: int
    uids: list[str]
    indicator: str | None  # the known-bad entry or confirmed controller that matched
    feed: str | None  # the known-bad list that has `indicator`
    family: str | None  # the malware that `feed` names
    reason: str
    unusual: str
    mac: str | None
    vendor: str | None
    host_name: str | None
    malware_class: str | None  # None unless the classifier flagged `flow`
    score: float | None
    novelty: float | None
    model_version: int | None
    features: list[str]


@dataclass(frozen=True, slots=True)
class StoredFinding:
    """The columns of a finding that a case shows."""

    number: int  # The key of its peers and evidence in this store.
    id: str
    case_id: str
    revision: int
    device_id: int  # 0 if the sources are forged.
    signal: int
    severity: int
    state: str
    time: float  # When the evidence was complete.
    first_seen: float
    last_seen: float
    flow_count: int
    src_ip: str
    peer: str
    reason: str
    unusual: str

    @property
    def signal_name(self) -> str:
        return SIGNALS_BY_NUMBER[self.signal].name

    @property
    def advice(self) -> str:
        if not self.device_id:
            return "Find the switch port or MAC that these come from."
        return ADVICE[self.signal_name][1]

    @property
    def is_suppressible(self) -> bool:
        return self.signal_name != "known-bad"


FINDING_COLUMNS = ", ".join(StoredFinding.__dataclass_fields__)


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    device_id: int
    name: str | None
    address: str | None
    mac: str | None
    vendor: str | None
    host_name: str | None
    state: str
    severity: int
    opened: float
    first_seen: float
    last_seen: float
    revision: int
    findings: list[StoredFinding]
    site: str | None = None  # Only at a server, where `id` is `ID@SITE`.
    is_ambiguous: bool = False  # Another site has a case with the same ID.
    is_lost: bool = False  # By its site, so the server decides it.

    @property
    def short_id(self) -> str:
        """The shortest id that selects this case, which is usually the site's own."""
        return self.id if self.is_ambiguous else get_local_id(self.id)


@dataclass(frozen=True, slots=True)
class Verdict:
    id: int
    case_id: str
    finding_id: str | None  # None if it decides the case.
    verdict: str
    note: str
    author: str
    time: float
    shared: str  # Hosts, separated by spaces.
    withdrawn: str
    changes_state: bool  # False if it only adds a note, shares or withdraws.
    reviewed_revision: int  # The revision that the author decided on.
    revision: int  # The revision that the verdict created.


@dataclass(frozen=True, slots=True)
class FindingSuppression:
    """All suppressions that come from one harmless finding."""

    finding_id: str
    case_id: str
    device_id: int
    name: str | None
    address: str | None
    host_name: str | None
    signal: str
    last_used: float  # In the log's time.
    scopes: list[Scope]


def get_local_id(key: str) -> str:
    """Return the id that the case or finding `key` has at its own site."""
    return key.partition("@")[0]


def hash_spared_finding(device_id: int, subject: str) -> str:
    """Return a key that counts a spared finding once without retaining its peer."""
    return hashlib.sha256(f"{device_id} {subject}".encode()).hexdigest()[:16]
