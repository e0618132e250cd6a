"""A case as a site forwards it: its findings, their peers and its verdicts, without its flows.

The server does not trust a snapshot, so each field is bounded and safe to render.
"""

import hashlib
import json
from dataclasses import asdict
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from fedids_base.errors import escape_control_characters
from fedids_detection.cases.details import (
    INFECTED_ADDRESSES,
    get_case_details,
    list_infected_addresses,
)
from fedids_detection.cases.verdicts import MAX_NOTE_LENGTH
from fedids_detection.intel.export import get_shared_hosts
from fedids_detection.signals import SIGNALS_BY_NUMBER
from fedids_detection.store import SensorStore

MAX_CASES = 5000  # For each site.
MAX_FINDINGS = MAX_VERDICTS = MAX_PEERS = 200
_PEERS_PER_CASE = 2000  # Divided between its findings.

type Id = Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
type State = Literal["open", "infected", "cleaned", "harmless"]
type Count = Annotated[int, Field(ge=0, lt=2**53)]
# Text and numbers are clipped, so that an odd value in a log cannot withhold a case.
type Label = Annotated[str, AfterValidator(lambda text: text[:255])]
type Host = Annotated[str, AfterValidator(lambda text: escape_control_characters(text[:255])[:255])]
type Text = Annotated[str, AfterValidator(lambda text: text[:MAX_NOTE_LENGTH])]
type Number = Annotated[float, AfterValidator(lambda value: max(0.0, min(value, 2.0**33)))]


class FindingSnapshot(BaseModel):
    id: Id
    revision: Count
    signal: int
    severity: Literal[1, 2]
    state: State
    time: Number
    first_seen: Number
    last_seen: Number
    flow_count: Count
    peer: Label
    indicator: Label | None
    feed: Label | None
    family: Label | None
    reason: Text
    unusual: Text
    src_ip: Label
    dest_ip: Label | None
    dest_port: Count | None
    proto: Label | None
    mac: Label | None
    vendor: Label | None
    host_name: Label | None
    malware_class: Label | None
    score: Number | None
    novelty: Number | None
    model_version: Count | None
    features: list[Label] = Field(max_length=10)
    alert_flow_count: Count
    alert_host_count: Count
    # The columns of `finding_peers` after `finding`.
    peers: list[tuple[Label, Label, Label, Label, Label, Count]] = Field(max_length=MAX_PEERS)


class VerdictSnapshot(BaseModel):
    finding_id: Id | None
    verdict: State
    note: Text
    author: Label
    time: Number
    shared: Text
    withdrawn: Text
    changes_state: bool
    reviewed_revision: Count
    revision: Count


class CaseSnapshot(BaseModel):
    id: Id
    digest: Id
    device_id: int = Field(ge=0, lt=2**32)
    name: Label | None
    address: Label | None
    mac: Label | None
    vendor: Label | None
    host_name: Label | None
    severity: Literal[1, 2]
    opened: Number
    first_seen: Number
    last_seen: Number
    revision: Count
    addresses: list[Host] = Field(max_length=MAX_PEERS)  # Of an infected device.
    shareable: list[Host] = Field(max_length=MAX_PEERS)
    shared: list[tuple[Host, Number]] = Field(max_length=MAX_PEERS)  # Each host and its expiry.
    findings: list[FindingSnapshot] = Field(min_length=1, max_length=MAX_FINDINGS)
    verdicts: list[VerdictSnapshot] = Field(max_length=MAX_VERDICTS)

    @model_validator(mode="after")
    def check_references(self) -> Self:
        if not {finding.signal for finding in self.findings} <= SIGNALS_BY_NUMBER.keys():
            raise ValueError("a finding has an unknown signal")
        if not {v.finding_id for v in self.verdicts} <= {None, *(f.id for f in self.findings)}:
            raise ValueError("a verdict names an unknown finding")
        return self


def read_digests(store: SensorStore) -> dict[str, str]:
    """Return a digest of each case to forward, by its id, with open and infected cases first.

    The cases of a forgotten device are left out, which erases them at the server.
    """
    rows = store.query(
        f"""SELECT cases.id, revision, state, opened, cases.last_seen, device_id, name,
            (SELECT count(*) FROM findings WHERE case_id = cases.id),
            (SELECT count(*) FROM shared_hosts WHERE case_id = cases.id), {INFECTED_ADDRESSES}
        FROM cases LEFT JOIN devices ON devices.id = device_id
        WHERE devices.id NOTNULL OR device_id = 0
        ORDER BY state NOT IN ('open', 'infected'), opened DESC LIMIT ?""",
        (MAX_CASES,),
    )
    return {row[0]: hashlib.sha256(repr(row[1:]).encode()).hexdigest()[:16] for row in rows}


def read_snapshot(store: SensorStore, case_id: str, digest: str) -> CaseSnapshot:
    """Return the case `case_id`. Call it in the same `store.snapshot()` as `read_digests`."""
    details = get_case_details(store, case_id)
    sql = "SELECT * FROM findings WHERE case_id = ? ORDER BY state != ?, time DESC LIMIT ?"
    findings = list(map(dict, store.query(sql, (case_id, details.case.state, MAX_FINDINGS))))
    findings.sort(key=lambda finding: finding["number"])
    peer_limit = min(MAX_PEERS, _PEERS_PER_CASE // len(findings))
    for finding in findings:
        sql = "SELECT * FROM finding_peers WHERE finding = ? LIMIT ?"
        finding["peers"] = [row[1:] for row in store.query(sql, (finding["number"], peer_limit))]
        finding["features"] = json.loads(finding["features"])
    finding_ids = {None, *(finding["id"] for finding in findings)}
    verdicts = [asdict(v) for v in details.verdicts if v.finding_id in finding_ids]
    return CaseSnapshot.model_validate(
        asdict(details.case)
        | {"digest": digest, "findings": findings, "verdicts": verdicts[-MAX_VERDICTS:]}
        | {"addresses": list_infected_addresses(store, case_id)[:MAX_PEERS]}
        | {"shareable": details.shareable[:MAX_PEERS]}
        | {"shared": list(get_shared_hosts(store, case_id).items())}
    )
