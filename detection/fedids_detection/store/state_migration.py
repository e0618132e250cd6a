"""Migration of the sensor's state from store format 1, which held it as JSON documents."""

import ipaddress
import json
import sqlite3
from collections.abc import Iterable
from statistics import median_high
from typing import Any

from fedids_detection.enrichment.columns import get_network
from fedids_detection.enrichment.domains import get_peer_group
from fedids_detection.records import EVIDENCE_COLUMNS, hash_spared_finding
from fedids_detection.signals import MIN_POOL_PEERS, SIGNALS_BY_NUMBER
from fedids_detection.store.case_schema import upsert_row
from fedids_detection.store.state_schema import MAX_SLOTS, create_tables
from fedids_detection.times import DAY, LEARNING_DAYS
from fedids_flows.networks import PRIVATE_NETWORKS, get_subnet

_TRUNCATED_PEER_COUNT = 30  # format 1 may have dropped peers of a device that had this many
type _Document = dict[str, Any]


def migrate_state(db: sqlite3.Connection) -> None:
    """Replace `devices`, `roster` and the metadata key `sensor` with the typed tables."""
    devices = [json.loads(row[0]) for row in db.execute("SELECT history FROM devices")]
    labels = {row[0]: row[1:] for row in db.execute("SELECT id, name, vendor FROM roster")}
    query = "DELETE FROM metadata WHERE key = 'sensor' RETURNING value"
    memory: _Document = next((json.loads(row[0]) for row in db.execute(query).fetchall()), {})
    db.execute("DROP TABLE devices")
    db.execute("DROP TABLE roster")
    create_tables(db)

    days = {day for seen in (memory.get("site", {}), *devices) for day in seen.get("days", ())}
    middle = median_high(memory.get("site", {}).get("days") or days or [0])
    writer = _Writer(db, sorted(days, key=lambda day: abs(day - middle))[:MAX_SLOTS])
    for device in devices:
        writer.write_device(device, *labels.get(device["id"], (None, None)))
    writer.write_events(memory.get("trails", {}))
    writer.write_scopes()

    inferred, progress = memory.get("inferred", {}), memory.get("progress", {})
    checkpoint = {
        "positions": progress.get("positions", {}),
        "row_counts": progress.get("rows", {}),
        "home": {
            "networks": inferred.get("own", {}),
            "counterparts": inferred.get("met", {}),
            "certain_versions": inferred.get("settled", []),
        },
        "routers": memory.get("routers", []),
        "spared": [hash_spared_finding(*finding) for finding in memory.get("spared", [])],
        "last_device_id": max((device["id"] for device in devices), default=0),
        "newest": max((device.get("last", 0) for device in devices), default=None),
    }
    db.execute("INSERT INTO metadata VALUES ('checkpoint', ?)", (json.dumps(checkpoint),))


class _Writer:
    def __init__(self, db: sqlite3.Connection, days: list[int]) -> None:
        self._db, self._bits = db, {day: 1 << slot for slot, day in enumerate(days)}
        db.executemany("INSERT INTO calendar VALUES (?, ?, 1)", enumerate(days))

    def write_device(self, device: _Document, name: str | None, vendor: str | None) -> None:
        device_id, days = device["id"], device.get("days", [])
        conversations = list(device.get("conversations", {}).values())
        seen = {"last_seen": device.get("last", device["first"]), "days": self._to_mask(days)}
        peers = {conversation["peer"] for conversation in conversations}
        is_truncated = len(peers) >= _TRUNCATED_PEER_COUNT or "many hosts" in peers
        row = {key: device.get(key) for key in ("id", "address", "mac", "host_name")} | seen
        row |= {"name": name, "vendor": vendor, "first_seen": device["first"], "is_new": False}
        row["last_seen"] = max(float(part.get("last", 0)) for part in (device, *conversations))
        answered = (c["first"] for c in conversations if c.get("answered"))
        row["first_answer"] = min(answered, default=None)
        row["is_learning"] = len(days) <= LEARNING_DAYS
        row["relearn_until"] = max(days, default=0) + LEARNING_DAYS + 1 if is_truncated else 0
        upsert_row(self._db, "devices", **row)
        for address in device.get("addresses", ()):
            start = device.get("arrived", 0) if address == device["address"] else 0
            row = {"address": address, "start": start, "device": device_id, "is_retired": False}
            is_dhcp = device.get("leased", False) and address == device["address"]
            upsert_row(
                self._db, "address_leases", **row | seen, mac=device.get("mac"), is_dhcp=is_dhcp
            )
        for address, host in device.get("names", {}).items():
            row = {"device": device_id, "address": address, "name": host, "is_resolved": False}
            upsert_row(self._db, "passive_dns", **row | seen)
        for conversation in conversations:
            self._write_conversation(device_id, conversation)

    def write_events(self, trails: _Document) -> None:
        events: dict[tuple[object, ...], _Document] = {}  # one for each family and flow
        for number, trail in trails.items():
            signal = SIGNALS_BY_NUMBER[int(number)]
            for key, hit in ((key, hit) for key, hits in trail.items() for hit in hits):
                flow = _enrich_flow(dict(zip(EVIDENCE_COLUMNS, hit["row"], strict=True)))
                row = events.setdefault((signal.family, *hit["row"]), flow | {"hits": 0})
                device_id, *subject = key.split()
                row |= {"family": signal.family, "device": int(device_id), "misses": 0}
                row["channel"] = row["peer"] if len(subject) > 1 else None
                row["hits"] |= signal.bit
        for event_id, row in enumerate(events.values()):
            row |= {"id": event_id, "end": row["ts"] + (row["duration"] or 0)}
            upsert_row(self._db, "window_events", **row, days=self._to_mask([row["ts"] // DAY]))

    def write_scopes(self) -> None:
        query = """SELECT id, device, subject, time, last, kept,
            (alert ->> '$.alert.signature_id') % 100 FROM findings"""
        for finding, device, subject, time, last, kept, number in self._db.execute(query):
            evidence = self._db.execute("SELECT row FROM evidence WHERE finding = ?", (finding,))
            indicator = {"indicator": subject.partition(" ")[2]}
            flows = [_enrich_flow(json.loads(row[0])) | indicator for row in evidence]
            row = {"finding": finding, "device": device, "signal": number, "raised_at": time}
            row |= {"last_seen": last, "evidence_count": kept, "days": self._to_mask([last // DAY])}
            columns = SIGNALS_BY_NUMBER[number].scope
            distinct = {tuple(flow[name] for name in columns): flow for flow in flows}.values()
            compared = {"compared": " ".join(("device", *columns)), "is_wide": False}
            scopes = [{name: flow[name] for name in columns} | compared for flow in distinct]
            if len(scopes) >= MIN_POOL_PEERS and subject == f"calls {flows[0]['port']}":
                pool = {"compared": "device channel port", "is_wide": True}
                scopes.append(pool | {"port": flows[0]["port"]})
            for position, scope in enumerate(scopes):
                upsert_row(self._db, "finding_scopes", **row | scope, position=position)

    def _write_conversation(self, device_id: int, old: _Document) -> None:
        days, flow_count = old.get("days") or [old["first"] // DAY], old.get("flows", 0)
        hosts, is_pooled = old.get("hosts", {}), old["peer"].startswith("many ")
        common = {"device": device_id, "port": old["port"], "days": self._to_mask(days)}
        common["last_seen"] = old.get("last", old["first"])
        for peer in set(map(get_network, hosts)) if is_pooled else [old["peer"]]:
            row = {"peer": peer, "is_named": old["named"], "is_new": old.get("new", False)}
            row["peer_group"] = get_peer_group(peer) if old["named"] else old["port"]
            row |= {"first_day": min(days), "first_seen": old["first"], "flow_count": flow_count}
            row["first_answer"] = old["first"] if old.get("answered") else None
            row["first_day_flow_count"] = 0 if is_pooled else flow_count // len(days)
            row["suspect_since"] = min(days) if old.get("finding") else None
            upsert_row(self._db, "conversations", **row | common)
        for address, name in hosts.items():
            row = {"address": address, "name": name or "", "network": get_network(address)}
            row["peer"] = row["network"] if is_pooled else old["peer"]
            upsert_row(self._db, "contacts", **row | common)

    def _to_mask(self, days: Iterable[int]) -> int:
        return sum({self._bits.get(day, 0) for day in days})


def _enrich_flow(flow: _Document) -> _Document:
    """Add to a format 1 evidence row the columns that scopes and windows use."""
    address = flow["id.resp_h"] or "0.0.0.0"
    is_local = any(ipaddress.ip_address(address) in network for network in PRIVATE_NETWORKS)
    if (flow["peer"] or "").startswith("many ") or flow["peer"] == get_subnet(address):
        flow["peer"] = get_network(address)
    subnet = "local" if is_local else get_subnet(address)
    return flow | {"address": flow["id.resp_h"], "subnet": subnet, "outbound": not is_local}
