"""Listing and counting the cases that match a filter."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fedids_base.errors import FedidsError, get_choice
from fedids_detection.records import FINDING_COLUMNS, STATES, Case, StoredFinding
from fedids_detection.state.queries import DEVICE_FILTER
from fedids_detection.store import SensorStore, parse_address

_ORDER = "ORDER BY state != 'open', severity, opened DESC, id"
_COLUMNS = """id, device_id, address, mac, vendor, host_name, state, severity, opened, first_seen,
    last_seen, revision, (SELECT name FROM devices WHERE id = device_id) AS name"""
_PREFIX = "substr(cases.id, 1, instr(cases.id, '@'))"
_FLEET_COLUMNS = f""", site, is_lost, (SELECT count(*) > 1 FROM cases AS other
    WHERE other.id BETWEEN {_PREFIX} AND {_PREFIX} || '~') AS is_ambiguous"""
# The unary plus keeps SQLite from choosing an index for one branch of the OR.
_CONDITIONS = {
    "ids": "id IN (SELECT value FROM json_each(:ids))",
    "device_id": "device_id = :device_id",
    "state": "state = :state",
    "site": "site = :site",
    "since": "last_seen >= :since",
    "until": "first_seen < :until",
    "device": f"""(+device_id IN (SELECT id FROM devices WHERE {DEVICE_FILTER})
        OR address = lower(:device) OR id = lower(:device))""",
    "peer": """EXISTS (SELECT 1 FROM findings CROSS JOIN finding_peers AS peers ON finding = number
        WHERE case_id = cases.id AND iif(:address IS NOT NULL, peers.address = :address,
            peers.peer = :peer OR instr('.' || name || ' .' || peers.address, '.' || :peer)))""",
}
# A server has too many cases for those joins, so it searches the text that each case stores.
_FLEET_CONDITIONS = _CONDITIONS | {
    "device": """(instr(device_text, :device_text) OR id = :device
        OR id BETWEEN :id_min AND :id_max)""",
    "peer": "instr(peer_text, :peer_text)",
}


class UnknownCaseError(FedidsError):
    pass


@dataclass(frozen=True, kw_only=True)
class CaseFilter:
    """Conditions that a case must all meet. A complete IP address matches only itself."""

    device: str | None = None  # A case id, or part of an address, MAC, name or vendor.
    peer: str | None = None  # A network, or part of an address or name from the start of a label.
    since: float | None = None  # Both times are compared with the case's flows.
    until: float | None = None
    state: str | None = None
    site: str | None = None  # Only at a server.
    device_id: int | None = None
    ids: Collection[str] | None = None

    def to_sql(self, store: SensorStore) -> tuple[str, dict[str, object]]:
        """Return a WHERE condition on the table `cases`, and its parameters."""
        if self.state is not None:
            get_choice("status", self.state, dict.fromkeys(STATES))
        templates = _FLEET_CONDITIONS if store.is_fleet else _CONDITIONS
        conditions = (templates[name] for name, value in vars(self).items() if value is not None)
        peer, device = (self.peer or "").strip().lower(), (self.device or "").casefold()
        parameters = {"peer": peer.strip("."), "address": (address := parse_address(peer))}
        parameters["peer_text"] = f"\n.{address}\n" if address else f".{peer.strip('.')}"
        parameters["device_text"] = f"\n{exact}\n" if (exact := parse_address(device)) else device
        parameters |= {"id_min": f"{device}@", "id_max": f"{device}@~"}
        parameters["ids"] = json.dumps(list(self.ids or ()))
        return " AND ".join(conditions) or "TRUE", vars(self) | parameters


def build_device_text(labels: Iterable[str | None], mac: str | None) -> str:
    """Return the column `device_text`: a line for each label, and for each spelling of `mac`."""
    digits = (mac := mac or "").replace(":", "")
    spellings = mac, mac.replace(":", "-"), digits, ".".join(re.findall("....", digits))
    return "\n".join(["", *filter(None, (*labels, *spellings)), ""]).casefold()


def build_peer_text(hosts: Iterable[str]) -> str:
    """Return the column `peer_text`, in which a dot precedes every label of `hosts`."""
    return "\n" + "".join(f".{host.lower()}\n" for host in dict.fromkeys(hosts) if host)


def list_cases(
    store: SensorStore, case_filter: CaseFilter | None = None, limit: int = -1, offset: int = 0
) -> list[Case]:
    """Return the matching cases: open ones first, then by severity, then the latest first."""
    condition, parameters = (case_filter or CaseFilter()).to_sql(store)
    with store.snapshot():
        cases = store.query(
            f"""SELECT {_COLUMNS}{_FLEET_COLUMNS * store.is_fleet} FROM cases
            WHERE rowid IN
                (SELECT rowid FROM cases WHERE {condition} {_ORDER} LIMIT :limit OFFSET :offset)
            {_ORDER}""",
            parameters | {"limit": limit, "offset": offset},
        )
        rows = store.query(
            f"""SELECT {FINDING_COLUMNS} FROM findings
            WHERE case_id IN (SELECT value FROM json_each(?)) ORDER BY time, number""",
            (json.dumps([case["id"] for case in cases]),),
        )
    findings = defaultdict(list)
    for row in rows:
        findings[row["case_id"]].append(StoredFinding(*row))
    return [Case(**case, findings=findings[case["id"]]) for case in cases]


def get_case(store: SensorStore, case_id: str) -> Case:
    """Return the case `case_id`. At a server, `@SITE` is needed only if two sites have that id."""
    local_id, separator, site = case_id.strip().encode(errors="replace").decode().partition("@")
    sql = "SELECT id FROM cases WHERE id = ?1 OR id BETWEEN ?1 || '@' AND ?1 || '@~' LIMIT 5"
    if len(ids := store.query_column(sql, (local_id.lower() + separator + site,))) > 1:
        raise FedidsError(f"Several sites have a case {local_id}; give one of {', '.join(ids)}.")
    if not (cases := list_cases(store, CaseFilter(ids=ids))):
        raise UnknownCaseError(f"There is no case {case_id[:40]!r}; `fedids cases` lists them.")
    return cases[0]


def count_cases(store: SensorStore, case_filter: CaseFilter) -> dict[str, int]:
    """Return the number of matching cases in each state."""
    condition, parameters = case_filter.to_sql(store)
    sql = f"SELECT state, count(*) FROM cases WHERE {condition} GROUP BY state"
    return dict.fromkeys(STATES, 0) | store.query_dict(sql, parameters)


def find_next_case_id(store: SensorStore, case_filter: CaseFilter, case: Case) -> str | None:
    """Return the matching case that follows `case` in the list, wrapping around at the end."""
    condition, parameters = case_filter.to_sql(store)
    parameters |= {"severity": case.severity, "opened": case.opened, "id": case.id}
    for comparison in (">", "<"):
        sql = f"""SELECT id FROM cases WHERE {condition}
            AND (severity, -opened, id) {comparison} (:severity, -:opened, :id)
            ORDER BY severity, opened DESC, id LIMIT 1"""
        if rows := store.query(sql, parameters):
            return str(rows[0]["id"])
    return None


def find_device_site(store: SensorStore, device_id: int) -> str | None:
    """Return the site of `device_id` at a server, and None at a sensor."""
    sql = "SELECT site FROM cases WHERE device_id = ? LIMIT 1"
    return store.query_value(sql, (device_id,)) if store.is_fleet else None
