"""Verdicts that were given at the server, and wait for the case's site to apply them."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from fedids_base.errors import FedidsError
from fedids_detection.records import Case
from fedids_detection.store import SensorStore

DELIVERY_SECONDS = 5  # For how long the author waits for a connected site's answer.
_ACCEPTS_SQL = "SELECT 1 FROM sites WHERE name = ? AND health ->> 'accepts_verdicts'"


class VerdictRefusedError(FedidsError):
    """The site has refused a verdict, or an earlier verdict still waits for the site."""


@dataclass(frozen=True)
class PendingVerdict:
    verdict: str
    author: str
    note: str
    time: float
    refusal: str | None  # None until the site refuses it.


def enqueue_verdict(store: SensorStore, case: Case, request: dict[str, Any]) -> None:
    """Queue `request`, the fields of a `VerdictRequest`, within the caller's transaction.

    The verdict `open` cancels a waiting verdict, and no other verdict replaces one.
    """
    document = json.dumps(request)
    sql = "SELECT request FROM pending_verdicts WHERE case_id = ? AND refusal ISNULL"
    if waiting := store.query_value(sql, (case.id,)):
        if waiting == document:
            return
        if request["verdict"] != "open":
            earlier = json.loads(waiting)
            raise VerdictRefusedError(
                f"The verdict {earlier['verdict']} by {earlier['author']} on case {case.id} still "
                f"waits for {case.site}; cancel it first, with the verdict open."
            )
        store.query("DELETE FROM pending_verdicts WHERE case_id = ?", (case.id,))
    elif store.query(_ACCEPTS_SQL, (case.site,)):
        sql = "REPLACE INTO pending_verdicts (case_id, site, request, time) VALUES (?, ?, ?, ?)"
        store.query(sql, (case.id, case.site, document, time.time()))
    else:
        raise FedidsError(
            f"{case.site} accepts no verdicts from the server; decide the case at the site, or "
            "start its client with --accept-verdicts."
        )


def wait_for_delivery(store: SensorStore, case_ids: Collection[str]) -> None:
    """Wait until connected sites have answered for `case_ids`, and raise an error on a refusal."""
    sql = """SELECT refusal, site FROM pending_verdicts JOIN sites ON name = site
        WHERE case_id IN (SELECT value FROM json_each(?)) AND (is_connected OR refusal NOTNULL)"""
    deadline, parameters = time.monotonic() + DELIVERY_SECONDS, (json.dumps(list(case_ids)),)
    while None in store.query_column(sql, parameters) and time.monotonic() < deadline:
        time.sleep(0.05)
    for refusal, site in store.query(sql, parameters):
        if refusal:
            raise VerdictRefusedError(f"{site} refused the verdict: {refusal}")


def get_pending_verdict(store: SensorStore, case_id: str) -> PendingVerdict | None:
    sql = """SELECT request ->> 'verdict', request ->> 'author', request ->> 'note', time, refusal
        FROM pending_verdicts WHERE case_id = ?"""
    return next((PendingVerdict(*row) for row in store.query(sql, (case_id,))), None)
