import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

import fedids
from fedids_detection.cases.outbox import Outbox
from fedids_detection.store import STORE_FILE_NAME, SensorStore
from support.monitoring import ROOT


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/v2/sensor/state", tmp_path / "state")


def connect_database(state):
    return closing(sqlite3.connect(state / STORE_FILE_NAME, autocommit=True))


def test_queued_alerts_are_rendered_as_the_release_stored_them(state):
    with connect_database(state) as db:
        rows = db.execute("UPDATE findings SET printed = 0 RETURNING alert").fetchall()
    lines = []
    with closing(SensorStore(state)) as store:
        Outbox(store, lines.append, rate_limited=False).flush()
    lines = [re.sub(r'"(site|feed|family)": null, ', "", line) for line in lines]  # newer keys
    assert sorted(lines) == sorted(f"{alert}\n" for (alert,) in rows)


def test_harmless_verdict_covers_only_evidence_from_before_it(state):
    with connect_database(state) as db:
        [(finding_id, row), *_] = db.execute(
            """SELECT finding, row FROM evidence JOIN findings ON findings.id = finding
            JOIN cases ON cases.id = "case" WHERE state = 'harmless'"""
        )
        flow = json.loads(row)
        unreviewed = flow | {"ts": 4e9, "id.resp_h": "192.0.2.99", "peer": "many hosts"}
        db.execute("INSERT INTO evidence VALUES (?, ?)", (finding_id, json.dumps(unreviewed)))
    [suppression] = fedids.suppressions(state)
    assert suppression["scope"] == [{"peer": flow["peer"], "port": flow["port"]}]
    assert [case["id"] for case in fedids.cases(state, peer="192.0.2.99")] == [suppression["case"]]


def test_store_in_use_by_the_release_is_not_migrated(state):
    with connect_database(state) as db:
        db.execute("SELECT * FROM memory").fetchall()
        with pytest.raises(fedids.FedidsError, match="stop any older fedids"):
            fedids.cases(state)
        assert db.execute("PRAGMA user_version").fetchall() == [(1,)]
    assert len(fedids.cases(state)) == 4
