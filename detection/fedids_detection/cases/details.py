"""Everything that is stored about one case."""

from dataclasses import dataclass

from fedids_detection.cases.controllers import select_controllers
from fedids_detection.cases.search import get_case
from fedids_detection.cases.verdict_queue import PendingVerdict, get_pending_verdict
from fedids_detection.intel.export import get_shared_hosts
from fedids_detection.intel.feed import IntelFeed
from fedids_detection.records import (
    EVIDENCE_COLUMNS,
    FINDING_COLUMNS,
    Case,
    Flow,
    Scope,
    StoredFinding,
    Verdict,
)
from fedids_detection.state.queries import Conversation, Device, get_device, list_conversations
from fedids_detection.store import SensorStore

# The addresses that the device of a case with an infected finding holds now, separated by spaces.
INFECTED_ADDRESSES = """(SELECT group_concat(address, ' ') FROM address_leases AS own
    WHERE EXISTS (SELECT 1 FROM findings WHERE case_id = cases.id AND state = 'infected')
    AND device = cases.device_id
    AND start = (SELECT max(start) FROM address_leases WHERE address = own.address))"""


@dataclass(frozen=True)
class CaseDetails:
    case: Case
    device: Device | None
    usual: list[Conversation]
    flows: list[Flow]  # In time order, each with the key `finding`.
    verdicts: list[Verdict]
    federation: dict[str, str | None]  # What other sites know, by finding id.
    shareable: list[str]
    shared: list[str]
    pending: PendingVerdict | None  # Only at a server.


def get_case_details(store: SensorStore, case_id: str) -> CaseDetails:
    with store.snapshot():
        case, feed = get_case(store, case_id), IntelFeed.load(store)
        evidence = read_device_evidence(store, case.device_id)
        flows = [flow for finding in case.findings for flow in evidence[finding]]
        conversations = list_conversations(store, case.device_id)
        shareable, pending = select_controllers(case.findings, evidence), None
        if case.site:  # The flows stay at the site, which sends what it derives from them.
            hosts = store.query_value("SELECT shareable FROM cases WHERE id = ?", (case.id,))
            shareable, pending = hosts.split(), get_pending_verdict(store, case.id)
            sql = """SELECT name, address AS "id.resp_h", peer, port FROM finding_peers
                WHERE finding = ?"""
            evidence = {f: list(map(dict, store.query(sql, (f.number,)))) for f in case.findings}
        return CaseDetails(
            case,
            get_device(store, case.device_id),
            [conversation for conversation in conversations if conversation.is_usual],
            sorted(flows, key=lambda flow: flow["ts"]),
            read_case_verdicts(store, case.id),
            {finding.id: feed.describe_peers(evidence[finding]) for finding in case.findings},
            shareable,
            list(get_shared_hosts(store, case.id)),
            pending,
        )


def read_device_evidence(store: SensorStore, device_id: int) -> dict[StoredFinding, list[Flow]]:
    """Return the stored flows of every finding of `device_id`."""
    evidence = {}
    sql = f"SELECT {FINDING_COLUMNS} FROM findings WHERE device_id = ?"
    for finding in (StoredFinding(*row) for row in store.query(sql, (device_id,))):
        evidence[finding] = [
            dict(zip(EVIDENCE_COLUMNS, row[1:], strict=True))
            | {"failed": bool(row[-1]), "finding": finding.id}
            for row in store.query("SELECT * FROM evidence WHERE finding = ?", (finding.number,))
        ]
    return evidence


def read_case_verdicts(store: SensorStore, case_id: str) -> list[Verdict]:
    rows = store.query("SELECT * FROM verdicts WHERE case_id = ? ORDER BY id", (case_id,))
    return [Verdict(**row) for row in rows]


def read_scopes(store: SensorStore, finding: StoredFinding, limit: int = -1) -> list[Scope]:
    """Return the peers and ports of `finding`, which a harmless verdict would suppress."""
    sql = "SELECT DISTINCT peer, port FROM finding_peers WHERE finding = ? LIMIT ?"
    return store.query(sql, (finding.number, limit))


def list_infected_addresses(store: SensorStore, case_id: str) -> list[str]:
    """Return the addresses to block for `case_id`, the shortest first, as IPv4 ones are."""
    sql = f"SELECT {'addresses' if store.is_fleet else INFECTED_ADDRESSES} FROM cases WHERE id = ?"
    return sorted((store.query_value(sql, (case_id,)) or "").split(), key=len)


def read_host_states(store: SensorStore, case_id: str, host: str) -> set[str]:
    """Return the states of the findings of `case_id` that have `host` as a peer."""
    sql = """SELECT DISTINCT state FROM findings JOIN finding_peers ON finding = number
        WHERE case_id = ? AND ? IN (address, name)"""
    return set(store.query_column(sql, (case_id, host)))
