"""The tables of cases, intel and notifications, and what a server adds to them.

A case's `revision` grows with every finding, peer and verdict that it gains, and each of those
rows records the revision that added it.
"""

import sqlite3

CASE_TABLES = """
CREATE TABLE cases (
    id TEXT PRIMARY KEY, device_id INTEGER NOT NULL, address TEXT, mac TEXT, vendor TEXT,
    host_name TEXT, state TEXT NOT NULL, severity INTEGER NOT NULL, opened REAL NOT NULL,
    first_seen REAL NOT NULL, last_seen REAL NOT NULL, revision INTEGER NOT NULL);
CREATE INDEX cases_device ON cases (device_id, state);
CREATE INDEX cases_order ON cases (state != 'open', severity, opened DESC, id);

CREATE TABLE findings (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, case_id TEXT NOT NULL,
    revision INTEGER NOT NULL, device_id INTEGER NOT NULL, signal INTEGER NOT NULL,
    severity INTEGER NOT NULL, state TEXT NOT NULL, printed BOOLEAN NOT NULL, time REAL NOT NULL,
    first_seen REAL NOT NULL, last_seen REAL NOT NULL, flow_count INTEGER NOT NULL,
    peer TEXT NOT NULL, indicator TEXT, reason TEXT NOT NULL, unusual TEXT NOT NULL,
    -- The remaining columns describe the moment of the alert, and never change.
    uid TEXT, src_ip TEXT NOT NULL, src_port INTEGER, dest_ip TEXT, dest_port INTEGER, proto TEXT,
    mac TEXT, vendor TEXT, host_name TEXT, malware_class TEXT, score REAL, novelty REAL,
    feed TEXT, family TEXT, model_version INTEGER, features TEXT NOT NULL, uids TEXT NOT NULL,
    alert_flow_count INTEGER NOT NULL, alert_host_count INTEGER NOT NULL);
CREATE INDEX findings_case ON findings (case_id, time);
CREATE INDEX findings_device ON findings (device_id);
CREATE INDEX findings_unprinted ON findings (severity, time) WHERE NOT printed;

-- `peer` is the unit of a suppression: a domain, a network or one address. `source` is the device's
-- address, and `address` the host or resolver. A scan adds many rows, so there is no other index.
CREATE TABLE finding_peers (
    finding INTEGER, peer TEXT, port TEXT, source TEXT, address TEXT, name TEXT,
    revision INTEGER NOT NULL, PRIMARY KEY (finding, peer, port, source, address, name)
) WITHOUT ROWID;

CREATE TABLE evidence (
    finding INTEGER NOT NULL, ts REAL NOT NULL, uid TEXT, "id.orig_h" TEXT, "id.orig_p" INTEGER,
    "id.resp_h" TEXT, "id.resp_p" INTEGER, proto TEXT, service TEXT, duration REAL,
    orig_bytes INTEGER, resp_bytes INTEGER, conn_state TEXT, history TEXT, orig_pkts INTEGER,
    resp_pkts INTEGER, orig_ip_bytes INTEGER, name TEXT, peer TEXT, port TEXT, failed BOOLEAN);
CREATE INDEX evidence_finding ON evidence (finding);

CREATE TABLE verdicts (
    id INTEGER PRIMARY KEY, case_id TEXT NOT NULL, finding_id TEXT, verdict TEXT NOT NULL,
    note TEXT NOT NULL, author TEXT NOT NULL, time REAL NOT NULL, shared TEXT NOT NULL,
    withdrawn TEXT NOT NULL, changes_state BOOLEAN NOT NULL, reviewed_revision INTEGER NOT NULL,
    revision INTEGER NOT NULL);
CREATE INDEX verdicts_case ON verdicts (case_id);

CREATE TABLE suppressions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, finding_id TEXT NOT NULL, device_id INTEGER NOT NULL,
    signal TEXT NOT NULL, peer TEXT NOT NULL, port TEXT NOT NULL, last_used REAL NOT NULL,
    UNIQUE (finding_id, peer, port));
CREATE INDEX suppressions_device ON suppressions (device_id);

CREATE TABLE shared_hosts (
    case_id TEXT, host TEXT, until REAL NOT NULL, PRIMARY KEY (case_id, host)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS controllers (
    peer TEXT PRIMARY KEY, sites INTEGER NOT NULL, until REAL NOT NULL);
CREATE TABLE IF NOT EXISTS sightings (
    day INTEGER NOT NULL, bits BLOB NOT NULL, until REAL NOT NULL);

-- Triggers fill the queue in the transaction that stores a finding or verdict. A row only refers
-- to those, so erasing a case erases its notifications too.
CREATE TABLE notifications (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, finding INTEGER, verdict INTEGER, event TEXT);
CREATE INDEX notifications_finding ON notifications (finding);
CREATE INDEX notifications_verdict ON notifications (verdict);
-- An endpoint is known by a digest, because its URL is a secret.
CREATE TABLE notification_endpoints (digest TEXT PRIMARY KEY);
-- Each event that an endpoint has yet to receive. `rejected` is when it took a later one instead.
CREATE TABLE deliveries (
    digest TEXT, sequence INTEGER, rejected REAL, PRIMARY KEY (digest, sequence)) WITHOUT ROWID;
CREATE INDEX deliveries_sequence ON deliveries (sequence);
CREATE TRIGGER enqueue_deliveries AFTER INSERT ON notifications BEGIN
    INSERT INTO deliveries SELECT digest, NEW.sequence, NULL FROM notification_endpoints;
END;
-- A server also receives findings that their site had closed earlier.
CREATE TRIGGER enqueue_finding AFTER INSERT ON findings
    WHEN NEW.state IN ('open', 'infected') AND EXISTS (SELECT 1 FROM notification_endpoints)
    BEGIN INSERT INTO notifications (finding) VALUES (NEW.number); END;
CREATE TRIGGER enqueue_verdict AFTER INSERT ON verdicts
    WHEN EXISTS (SELECT 1 FROM notification_endpoints)
    BEGIN INSERT INTO notifications (verdict) VALUES (NEW.id); END;

-- Deleting a row deletes those that belong to it. A site keeps the id of each case that it has
-- deleted, so that its server can distinguish those from the cases that it has lost.
CREATE TABLE deleted_cases (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TRIGGER delete_case AFTER DELETE ON cases BEGIN
    INSERT OR IGNORE INTO deleted_cases SELECT OLD.id WHERE NOT instr(OLD.id, '@');
    DELETE FROM findings WHERE case_id = OLD.id;
    DELETE FROM verdicts WHERE case_id = OLD.id;
    DELETE FROM shared_hosts WHERE case_id = OLD.id;
END;
CREATE TRIGGER delete_finding AFTER DELETE ON findings BEGIN
    DELETE FROM finding_peers WHERE finding = OLD.number;
    DELETE FROM evidence WHERE finding = OLD.number;
    DELETE FROM suppressions WHERE finding_id = OLD.id;
    DELETE FROM notifications WHERE finding = OLD.number;
END;
CREATE TRIGGER delete_verdict AFTER DELETE ON verdicts
    BEGIN DELETE FROM notifications WHERE verdict = OLD.id; END;
CREATE TRIGGER delete_notification AFTER DELETE ON notifications
    BEGIN DELETE FROM deliveries WHERE sequence = OLD.sequence; END;
CREATE TRIGGER delete_last_delivery AFTER DELETE ON deliveries
    WHEN NOT EXISTS (SELECT 1 FROM deliveries WHERE sequence = OLD.sequence)
    BEGIN DELETE FROM notifications WHERE sequence = OLD.sequence; END;
"""

# At a server, the key of a case is `ID@SITE`.
FLEET_TABLES = """
ALTER TABLE cases ADD COLUMN site TEXT;
-- The hosts that the site's flows mark as controllers, separated by spaces.
ALTER TABLE cases ADD COLUMN shareable TEXT;
-- The addresses that an infected device holds now, separated by spaces.
ALTER TABLE cases ADD COLUMN addresses TEXT;
-- The site's store no longer has the case, so this is the only copy.
ALTER TABLE cases ADD COLUMN is_lost BOOLEAN;
ALTER TABLE cases ADD COLUMN device_text TEXT;
ALTER TABLE cases ADD COLUMN peer_text TEXT;
-- Each covers one kind of search, which then reads the index in order and never the table.
CREATE INDEX cases_search ON cases
    (state, severity, opened DESC, id, first_seen, last_seen, device_text);
CREATE INDEX cases_peer_search ON cases
    (state, severity, opened DESC, id, first_seen, last_seen, device_text, peer_text);
CREATE INDEX cases_device_search ON cases (device_id, state, id, device_text);
CREATE INDEX cases_site ON cases (site, state);
CREATE INDEX findings_signal ON findings (signal);

CREATE TABLE accounts (name TEXT PRIMARY KEY, secret_hash TEXT NOT NULL, created REAL NOT NULL);

CREATE TABLE sites (
    number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, reported REAL NOT NULL,
    is_connected BOOLEAN NOT NULL DEFAULT TRUE, is_over_quota BOOLEAN NOT NULL DEFAULT FALSE,
    health TEXT NOT NULL DEFAULT '{}');

-- A row outlives a case that the server's retention deletes, so that the site does not resend it.
CREATE TABLE forwarded_cases (
    site TEXT, id TEXT, digest TEXT NOT NULL, size INTEGER NOT NULL, PRIMARY KEY (site, id)
) WITHOUT ROWID;

CREATE TABLE pending_verdicts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, case_id TEXT NOT NULL UNIQUE, site TEXT NOT NULL,
    request TEXT NOT NULL, time REAL NOT NULL, refusal TEXT);
CREATE TRIGGER cases_delete_pending AFTER DELETE ON cases
    BEGIN DELETE FROM pending_verdicts WHERE case_id = old.id; END
"""


def upsert_row(db: sqlite3.Connection, table: str, **values: object) -> int:
    """Insert a row of `values`, or update the row that has its key, and return its rowid."""
    names, placeholders = ", ".join(f'"{name}"' for name in values), ", ".join("?" * len(values))
    sql = f"""INSERT INTO {table} ({names}) VALUES ({placeholders})
        ON CONFLICT DO UPDATE SET ({names}) = ({placeholders}) RETURNING rowid"""
    [(rowid,)] = db.execute(sql, 2 * [*values.values()])
    return int(rowid)
