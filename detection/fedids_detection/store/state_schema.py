"""The SQL schema of the sensor's state. Every `days` column is a bitmask of `calendar` slots."""

import sqlite3

MAX_SLOTS = 62  # twice the retention period, and within a signed 64-bit integer

_TABLES = {
    # `hours` is a bitmask of the hours of `day` that have records.
    "calendar": "slot INTEGER PRIMARY KEY, day INTEGER, hours INTEGER",
    # No peer is new to a device before `relearn_until`, a day that only the migration sets.
    "devices": """id INTEGER PRIMARY KEY, name TEXT, address TEXT, mac TEXT, vendor TEXT,
        host_name TEXT, first_seen REAL, last_seen REAL, first_answer REAL, days INTEGER,
        is_learning BOOLEAN, is_new BOOLEAN, relearn_until INTEGER""",
    # A lease is retired when its device takes another random MAC.
    "address_leases": """address TEXT, start REAL, device INTEGER, mac TEXT, is_dhcp BOOLEAN,
        is_retired BOOLEAN, last_seen REAL, days INTEGER, PRIMARY KEY (address, start)""",
    "passive_dns": """device INTEGER, address TEXT, name TEXT, is_resolved BOOLEAN,
        last_seen REAL, days INTEGER, PRIMARY KEY (device, address, name)""",
    # `suspect_since` is the day on which the conversation joined a finding.
    "conversations": """device INTEGER, peer TEXT, port TEXT, peer_group TEXT, is_named BOOLEAN,
        is_new BOOLEAN, first_day INTEGER, first_seen REAL, last_seen REAL, first_answer REAL,
        flow_count INTEGER, first_day_flow_count INTEGER, suspect_since INTEGER, days INTEGER,
        PRIMARY KEY (device, peer, port)""",
    # The exact hosts of each conversation. `name` is empty for a nameless one.
    "contacts": """device INTEGER, address TEXT, name TEXT, port TEXT, peer TEXT, network TEXT,
        last_seen REAL, days INTEGER, PRIMARY KEY (device, address, name, port)""",
    # A row for each group of peers in which a device often meets new ones.
    "peer_rates": """device INTEGER, peer_group TEXT, answered BOOLEAN, peers_per_day REAL,
        required_calls INTEGER, PRIMARY KEY (device, peer_group, answered)""",
    # `calls` has a conversation's latest calls, as little-endian float32 rows of CALL_FIELDS. The
    # columns from `udp` to `first_lookup` are the features that do not come from those rows.
    "call_windows": """device INTEGER, peer TEXT, port TEXT, "id.orig_h" TEXT, address TEXT,
        udp BOOLEAN, web_port BOOLEAN, standard_port BOOLEAN, named BOOLEAN, unnamed BOOLEAN,
        sends_dns BOOLEAN, peer_count REAL, first_lookup BOOLEAN, total_calls INTEGER, calls BLOB,
        distinct_calls INTEGER, last_source_port INTEGER, last_start REAL, last_seen REAL,
        days INTEGER, PRIMARY KEY (device, peer, port)""",
    # When a device last used a name, sent any DNS query, and sent one to a usual resolver.
    "device_lookups": """device INTEGER PRIMARY KEY, last_name REAL, last_query REAL,
        last_usual_query REAL""",
    "recent_queries": """device INTEGER, position INTEGER, "end" REAL,
        PRIMARY KEY (device, position)""",
    # `hits` and `misses` are bitmasks of signal numbers.
    "window_events": """id INTEGER, family TEXT, hits INTEGER, misses INTEGER,
        device INTEGER, "end" REAL, days INTEGER, address TEXT, subnet TEXT, channel TEXT,
        outbound BOOLEAN, indicator TEXT, required_calls INTEGER, ts REAL, uid TEXT,
        "id.orig_h" TEXT, "id.orig_p" INTEGER, "id.resp_h" TEXT, "id.resp_p" INTEGER, proto TEXT,
        service TEXT, duration REAL, orig_bytes INTEGER, resp_bytes INTEGER, conn_state TEXT,
        history TEXT, orig_pkts INTEGER, resp_pkts INTEGER, orig_ip_bytes INTEGER, name TEXT,
        peer TEXT, port TEXT, failed BOOLEAN, PRIMARY KEY (id, family)""",
    # A later hit joins `finding` if it equals such a row in the `compared` columns.
    "finding_scopes": """finding TEXT, position INTEGER, device INTEGER, signal INTEGER,
        compared TEXT, is_wide BOOLEAN, raised_at REAL, last_seen REAL, evidence_count INTEGER,
        days INTEGER, peer TEXT, port TEXT, address TEXT, subnet TEXT, channel TEXT,
        outbound BOOLEAN, indicator TEXT, PRIMARY KEY (finding, position)""",
    "record_digests": "hour INTEGER, digests BLOB",
    # Merges and removals (no `target`) that a running sensor has yet to apply to its own rows.
    "device_edits": "source INTEGER, target INTEGER",
}


def create_tables(db: sqlite3.Connection) -> None:
    for name, columns in _TABLES.items():
        db.execute(f"CREATE TABLE {name} ({columns})")
    db.execute("CREATE INDEX address_leases_by_device ON address_leases (device)")
    db.execute("CREATE INDEX record_digests_by_hour ON record_digests (hour)")
