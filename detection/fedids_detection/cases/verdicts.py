"""Recording verdicts, whether or not the sensor is running."""

import getpass
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from fedids_base.errors import FedidsError, get_choice
from fedids_detection.cases.controllers import parse_host, select_controllers
from fedids_detection.cases.details import (
    read_case_verdicts,
    read_device_evidence,
    read_host_states,
)
from fedids_detection.cases.repository import set_finding_states
from fedids_detection.cases.search import get_case
from fedids_detection.cases.verdict_queue import enqueue_verdict, wait_for_delivery
from fedids_detection.intel import export
from fedids_detection.records import STATES, Case, StoredFinding, Verdict, get_local_id
from fedids_detection.store import SensorStore
from fedids_detection.store.case_schema import upsert_row

MAX_NOTE_LENGTH = 2000
SERVER_SUFFIX = " (server)"  # Of the author of a verdict that a site has received.
_MAX_LISTED_HOSTS = 5


class StaleRevisionError(FedidsError):
    """The case has changed since the revision that a verdict was given on."""


@dataclass(frozen=True)
class VerdictRequest:
    case_id: str
    verdict: str
    note: str = ""
    author: str = ""  # Defaults to the system account.
    finding_id: str | None = None  # Decide only this finding.
    revision: int | None = None  # Defaults to the case's current revision.
    share: bool = False  # Share the hosts that the evidence marks as controllers.
    share_hosts: Sequence[str] = ()
    withdraw: bool = False  # Stop sharing the case's hosts.

    @property
    def shares(self) -> bool:
        return self.share or bool(self.share_hosts)

    def is_recorded_as(self, verdict: Verdict) -> bool:
        """Return whether `verdict` has this request's revision, decision, note and author."""
        finding_id = verdict.finding_id and get_local_id(verdict.finding_id)
        return (
            (verdict.reviewed_revision, verdict.verdict) == (self.revision, self.verdict)
            and (finding_id, verdict.note) == (self.finding_id, self.note)
            and verdict.author.removesuffix(SERVER_SUFFIX) == (self.author or get_account_name())
        )


def record_verdicts(store: SensorStore, *requests: VerdictRequest) -> None:
    """Check and apply all `requests` in one transaction. A server queues them for their sites."""
    queued_ids = []
    with store.transaction() as db:
        for request in requests:
            request, case = _normalize_request(request), get_case(store, request.case_id)
            _validate_request(store, case, request)
            findings, revision = _select_findings(case, request), request.revision or case.revision
            if request.revision not in (None, case.revision):
                if _is_duplicate(read_case_verdicts(store, case.id), request):
                    continue
                _check_revision(store, case, request)
            if case.is_lost:
                db.execute("DELETE FROM pending_verdicts WHERE case_id = ?", (case.id,))
            elif case.site:
                # The revision makes a redelivery idempotent.
                fields = {"case_id": get_local_id(case.id), "revision": revision}
                enqueue_verdict(store, case, asdict(request) | fields)
                queued_ids.append(case.id)
                continue
            changed = [finding for finding in findings if finding.state != request.verdict]
            set_finding_states(db, case.id, (f.number for f in changed), request.verdict)
            for finding in changed:
                _replace_suppressions(store, finding, request.verdict)
            shared, withdrawn = _update_shared_hosts(store, request, bool(changed))
            db.execute("UPDATE cases SET revision = revision + 1 WHERE id = ?", (case.id,))
            upsert_row(
                db,
                "verdicts",
                case_id=case.id,
                finding_id=request.finding_id and findings[0].id,
                verdict=request.verdict,
                note=request.note,
                author=request.author,
                time=time.time(),
                shared=" ".join(shared),
                withdrawn=" ".join(withdrawn),
                changes_state=bool(changed),
                reviewed_revision=revision,
                revision=case.revision + 1,
            )
    if queued_ids:
        wait_for_delivery(store, queued_ids)


def get_account_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # A container's user may have no name.
        return "unknown"


def describe_verdict(verdict: Verdict, case: Case) -> str:
    """Return what the author of `verdict` did, as a predicate without a subject."""
    indexes = {finding.id: index for index, finding in enumerate(case.findings, 1)}
    target = f"finding {indexes[verdict.finding_id]}" if verdict.finding_id else "it"
    templates = {"open": "reopened {}", "cleaned": "marked {} as cleaned"}
    template = templates.get(verdict.verdict, f"found {{}} {verdict.verdict}")
    actions = [template.format(target)] if verdict.changes_state else []
    for action, hosts in (("shared", verdict.shared), ("withdrew", verdict.withdrawn)):
        actions += [f"{action} {hosts.replace(' ', ', ')}"] if hosts else []
    return " and ".join(actions) or "added a note"


def _normalize_request(request: VerdictRequest) -> VerdictRequest:
    note = request.note.encode(errors="replace").decode()
    finding_id = request.finding_id and request.finding_id.strip().lower()
    author = request.author or get_account_name()
    return replace(request, note=note, author=author, finding_id=finding_id)


def _validate_request(store: SensorStore, case: Case, request: VerdictRequest) -> None:
    get_choice("verdict", request.verdict, dict.fromkeys(STATES))
    if len(request.note) > MAX_NOTE_LENGTH:
        raise FedidsError(
            f"The note has {len(request.note):,} characters; shorten it to {MAX_NOTE_LENGTH:,}."
        )
    if request.shares and request.verdict not in ("infected", "cleaned"):
        raise FedidsError(
            "Only an infected or cleaned case has a controller to share; leave out --share."
        )
    if request.shares and case.is_lost:
        raise FedidsError(f"{case.site} has lost case {case.id}, so it cannot share its hosts.")
    if request.shares and not (store.is_fleet or export.is_sharing_enabled(store)):
        raise FedidsError(
            "This site does not share; start `fedids client` with --watch and --share first."
        )


def _select_findings(case: Case, request: VerdictRequest) -> list[StoredFinding]:
    """Return the findings to decide. A verdict on a case keeps earlier ones on single findings."""
    if request.finding_id is None:
        states = {case.state, "infected"} if request.verdict == "cleaned" else {case.state}
        return [finding for finding in case.findings if finding.state in states]
    finding_id = request.finding_id
    if not (findings := [f for f in case.findings if get_local_id(f.id) == finding_id]):
        raise FedidsError(
            f"Case {case.id} has no finding {finding_id!r}; `fedids cases {case.id}` lists them."
        )
    return findings


def _is_duplicate(verdicts: list[Verdict], request: VerdictRequest) -> bool:
    """Return whether `request` repeats the latest verdict, as a double click or a retry does."""
    return any(
        request.is_recorded_as(last)
        and bool(last.shared) == request.shares
        and (bool(last.withdrawn) or not request.withdraw)
        for last in verdicts[-1:]
    )


def _check_revision(store: SensorStore, case: Case, request: VerdictRequest) -> None:
    """Raise an error that lists the changes since `request.revision`, if they matter."""
    revision = request.revision or 0
    changes = [
        f"{verdict.author} {describe_verdict(verdict, case)}"
        for verdict in read_case_verdicts(store, case.id)
        if verdict.revision > revision
    ]
    for index, finding in enumerate(case.findings, 1):
        if finding.revision > revision:
            changes.append(f"finding {index} is new ({finding.signal_name}, {finding.peer})")
    # A running scan gains peers all the time, which matters only if they are suppressed or shared.
    if not (changes or request.verdict == "harmless" or request.share or revision > case.revision):
        return
    sql = """SELECT DISTINCT coalesce(nullif(name, ''), address) || ' ' || port FROM finding_peers
        WHERE finding = ? AND revision > ? LIMIT ?"""
    for index, finding in enumerate(case.findings, 1):
        rows = store.query(sql, (finding.number, revision, _MAX_LISTED_HOSTS + 1))
        if rows and finding.revision <= revision:
            hosts = [row[0] for row in rows[:_MAX_LISTED_HOSTS]]
            others = " and others" if len(rows) > len(hosts) else ""
            changes.append(f"finding {index} gained {', '.join(hosts)}{others}")
    raise StaleRevisionError(
        f"Case {case.id} has changed since revision {revision}: "
        f"{'; '.join(changes) or f'it is at revision {case.revision}'}. "
        "Review it again, and then decide."
    )


def _replace_suppressions(store: SensorStore, finding: StoredFinding, verdict: str) -> None:
    store.query("DELETE FROM suppressions WHERE finding_id = ?", (finding.id,))
    if verdict == "harmless" and finding.is_suppressible and not store.is_fleet:
        sql = "SELECT value ->> 'newest' FROM metadata WHERE key = 'checkpoint'"
        last_used = max(finding.last_seen, store.query_value(sql) or 0)
        store.query(
            """INSERT INTO suppressions (finding_id, device_id, signal, last_used, peer, port)
            SELECT DISTINCT ?, ?, ?, ?, peer, port FROM finding_peers WHERE finding = ?""",
            (finding.id, finding.device_id, finding.signal_name, last_used, finding.number),
        )


def _update_shared_hosts(
    store: SensorStore, request: VerdictRequest, changes_state: bool
) -> tuple[list[str], list[str]]:
    """Apply the sharing options of `request`, and return the hosts shared and withdrawn."""
    case = get_case(store, request.case_id)
    if case.is_lost:
        return [], []
    hosts = set(map(parse_host, request.share_hosts))
    if request.share:
        findings = _select_findings(case, request) if request.finding_id else case.findings
        hosts |= set(select_controllers(findings, read_device_evidence(store, case.device_id)))
    # A host stays shared unless the findings that name it have all stopped being infections.
    withdrawn = []
    for host in sorted(export.get_shared_hosts(store, case.id).keys() - hosts):
        states = read_host_states(store, case.id, host) or {f.state for f in case.findings}
        is_retracted = changes_state and {request.verdict, *states} <= {"open", "harmless"}
        if request.withdraw or is_retracted:
            withdrawn.append(host)
    export.save_shared_hosts(store, case.id, hosts, withdrawn)
    return sorted(hosts), withdrawn
