"""Read access to a sensor's state, in plain SQL so that commands start quickly."""

import json
from dataclasses import dataclass

from fedids_base.errors import FedidsError
from fedids_detection.enrichment.domains import NAMED_GROUP
from fedids_detection.store import SensorStore
from fedids_detection.times import BASELINE_DAYS, LEARNING_DAYS

DEVICE_FILTER = """(matches_search(:device, name, host_name, vendor, mac, address) OR id IN
    (SELECT device FROM address_leases WHERE matches_search(:device, address, mac)))"""
DAY_COUNT_SQL = "(SELECT count(*) FROM calendar WHERE days >> slot & 1)"


@dataclass(frozen=True, kw_only=True)
class Device:
    id: int
    name: str | None
    address: str
    addresses: list[str]
    mac: str | None
    vendor: str | None
    host_name: str | None
    first_seen: float
    last_seen: float
    day_count: int
    is_learning: bool
    is_new: bool  # it appeared after the site's own learning period
    conversation_count: int
    limitations: list[str]  # where a signal cannot work for this device


@dataclass(frozen=True, kw_only=True)
class Conversation:
    peer: str
    port: str
    first_seen: float
    last_seen: float
    flow_count: int
    days: list[int]  # since 1970
    is_usual: bool
    is_suspect: bool


def get_device(store: SensorStore, device_id: int) -> Device | None:
    return next(iter(_select_devices(store, "id = :device", device_id)), None)


def list_devices(store: SensorStore, text: str = "") -> list[Device]:
    return _select_devices(store, DEVICE_FILTER if text else "TRUE", text)


def find_device(store: SensorStore, text: str) -> Device:
    """Return the one device whose id, current address, MAC or name matches `text`."""
    exact = "CAST(id AS TEXT) = :device OR lower(name) = lower(:device)"
    devices = _select_devices(store, exact, text := text.strip())
    if text and not (devices or text.isdecimal()):  # a stale id must not match part of an address
        devices = list_devices(store, text)
    if len(devices) != 1:
        matches = ", ".join(f"{device.id} ({device.address})" for device in devices[:5])
        cause = f"several devices, such as {matches}" if devices else "no device"
        raise FedidsError(f"{text!r} matches {cause}; give an id from `fedids devices`.")
    return devices[0]


def list_conversations(store: SensorStore, device_id: int) -> list[Conversation]:
    """Return the conversations of `device_id`, the busiest first."""
    calendar = store.query("SELECT day, slot FROM calendar ORDER BY day")
    query = "SELECT peer, port FROM suppressions WHERE device_id = ?"
    suppressed = set(map(tuple, store.query(query, (device_id,))))
    query = "SELECT * FROM conversations WHERE device = ? ORDER BY flow_count DESC, peer, port"
    conversations = []
    for row in store.query(query, (device_id,)):
        days = [day for day, slot in calendar if row["days"] >> slot & 1]
        is_harmless = (row["peer"], row["port"]) in suppressed
        is_suspect = row["suspect_since"] is not None and not is_harmless
        is_usual = is_harmless or not row["is_new"] or len(days) >= BASELINE_DAYS
        fields = {k: row[k] for k in ("peer", "port", "first_seen", "last_seen", "flow_count")}
        fields |= {"is_usual": is_usual and not is_suspect, "is_suspect": is_suspect}
        conversations.append(Conversation(**fields, days=days))
    return conversations


def _select_devices(store: SensorStore, condition: str, parameter: object) -> list[Device]:
    query = f"""SELECT *, {DAY_COUNT_SQL} AS day_count,
            (SELECT count(*) FROM conversations WHERE device = id) AS conversation_count,
            (SELECT json_group_array(address) FROM address_leases AS own WHERE device = id AND start
                = (SELECT max(start) FROM address_leases WHERE address = own.address)) AS addresses
        FROM devices WHERE {condition} ORDER BY id"""
    devices = []
    for row in map(dict, store.query(query, {"device": parameter})):
        row |= {"is_learning": bool(row["is_learning"]), "is_new": bool(row["is_new"])}
        row["addresses"] = json.loads(row["addresses"]) or [row["address"]]
        row["limitations"] = _list_limitations(store, row["id"], row["is_learning"])
        devices.append(Device(**{name: row[name] for name in Device.__dataclass_fields__}))
    return devices


def _list_limitations(store: SensorStore, device_id: int, is_learning: bool) -> list[str]:
    if is_learning:
        return [f"new-peer cannot fire during the first {LEARNING_DAYS} days of a device."]
    limitations = []
    query = "SELECT * FROM peer_rates WHERE device = ? ORDER BY peer_group, answered"
    for _, group, answered, rate, required_calls in store.query(query, (device_id,)):
        peers = f"hosts under {group}" if "." in group else f"nameless hosts on {group}"
        peers = ("" if answered else "silent ") + ("domains" if group == NAMED_GROUP else peers)
        limitations.append(
            f"It meets new {peers} often ({rate:.1f} a day), so new-peer needs {required_calls:,} "
            "calls a day to such a peer, and ignores a connection that is held open."
        )
    return limitations
