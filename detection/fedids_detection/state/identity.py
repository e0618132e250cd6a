"""The rules by which addresses, MACs and DHCP leases are attributed to devices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from fedids_detection.state.checkpoint import Checkpoint
from fedids_detection.times import HOUR, MINUTE

type Row = dict[str, Any]
MIN_LEASE_TIME = 2 * HOUR  # a MAC that changes its IPv4 address sooner is a router's
MAX_NEW_IPV6 = 6  # so is one that takes more IPv6 addresses than this within MIN_LEASE_TIME
MAX_FAILOVER = 6 * HOUR  # an address idle for less keeps its device when its frames' MAC changes
_PLACEHOLDER_AGE = 10 * MINUTE


class IdentityResolver:
    """Applies sightings, in order of time, to rows of `devices` and `address_leases`."""

    def __init__(self, devices: Iterable[Row], leases: Iterable[Row], checkpoint: Checkpoint):
        self.devices = {device["id"]: device for device in devices}
        self.leases: list[Row] = []
        self.discarded_ids: set[int] = set()
        self._checkpoint = checkpoint
        self._by_address: dict[str, list[Row]] = defaultdict(list)
        self._by_mac: dict[str | None, list[Row]] = defaultdict(list)
        for lease in leases:
            self._index_lease(lease)

    def observe(
        self,
        address: str,
        time: float,
        mac: str | None,
        host_name: str | None,
        is_dhcp: bool,
        idle_seconds: float | None,
    ) -> None:
        """Attribute `address` from `time` on. It had been unused for `idle_seconds`."""
        if not is_dhcp and mac:
            if (current := self._get_current_lease(address)) and current["is_dhcp"]:
                return  # DHCP is more reliable than a frame's MAC
            if mac in self._checkpoint.routers or self._detect_router(mac, address, time):
                mac = None
        current = self._get_current_lease(address)
        if current and not mac:
            return
        history = [lease for lease in self._by_mac[mac] if not lease["is_retired"]] if mac else []
        if history:
            device = self.devices[history[-1]["device"]]
            self._discard_placeholder(current, device, time)
        else:
            is_failover = not is_dhcp and (idle_seconds or 0) < MAX_FAILOVER
            known = self._find_by_other_mac(current, mac, host_name, is_failover)
            device = known or self._create_device(address, time)
            device["mac"] = mac or device["mac"]
        device["host_name"] = host_name or device["host_name"]
        # A MAC has one primary address at a time, and any number of secondary ones.
        own = [lease for lease in history if lease["address"] == address or _is_primary(lease)]
        own = [lease for lease in own if _is_primary({"address": address}) == _is_primary(lease)]
        is_unchanged = own and own[-1]["address"] == address and own[-1]["is_dhcp"] >= is_dhcp
        if not (is_unchanged and current and current["device"] == device["id"]):
            self._add_lease(address, time, device, mac, is_dhcp)

    def _get_current_lease(self, address: str) -> Row | None:
        return self._by_address[address][-1] if self._by_address[address] else None

    def _find_by_other_mac(
        self, current: Row | None, mac: str | None, host_name: str | None, is_failover: bool
    ) -> Row | None:
        """Return the known device to which the unknown `mac` belongs, if there is one."""
        holder = self.devices[current["device"]] if current else None
        if holder and (not holder["mac"] or is_failover):
            return holder
        if not _is_random(mac) or self._by_mac[mac]:  # a retired MAC in use is another device's
            return None
        if holder and _is_random(holder["mac"]):
            known_name = holder["host_name"]
            if not (host_name and known_name) or host_name == known_name:
                return holder
        matches = [d for d in self.devices.values() if host_name and d["host_name"] == host_name]
        if len(matches) != 1 or not _is_random(matches[0]["mac"]):
            return None
        for lease in self._by_mac[matches[0]["mac"]]:
            lease["is_retired"] = True
        return matches[0]

    def _detect_router(self, mac: str, address: str, time: float) -> bool:
        """If frames of `address` show that `mac` is a router's, separate what it had joined."""
        leases = self._by_mac[mac]
        if _is_primary({"address": address}):
            last = next(filter(_is_primary, reversed(leases)), None)
            is_held = last and (last["is_dhcp"] or time - last["start"] <= MIN_LEASE_TIME)
            is_router = last and is_held and last["address"] != address
        else:
            recent = {row["address"] for row in leases if time - row["start"] <= MIN_LEASE_TIME}
            is_router = len(recent | {address}) > MAX_NEW_IPV6
        if not is_router:
            return False
        self._checkpoint.routers.add(mac)
        first = next((lease for lease in leases if lease["is_dhcp"]), leases[0])
        device = self.devices[first["device"]]
        for routed in dict.fromkeys(lease["address"] for lease in leases):
            holders = [self.devices.get(lease["device"]) for lease in self._by_address[routed]]
            if routed != first["address"] and holders[-1] is device:
                earlier = next((d for d in reversed(holders) if d and d is not device), None)
                self._add_lease(routed, time, earlier or self._create_device(routed, time))
        device |= {"address": first["address"], "mac": mac if first["is_dhcp"] else None}
        return True

    def _discard_placeholder(self, lease: Row | None, device: Row, time: float) -> None:
        """Undo the device that a look-up, which has no MAC, made of a new address of `device`."""
        holder = self.devices[lease["device"]] if lease else device
        if lease and not holder["mac"] and time - holder["first_seen"] <= _PLACEHOLDER_AGE:
            self.discarded_ids.add(holder["id"])
            lease["device"] = device["id"]

    def _create_device(self, address: str, time: float) -> Row:
        self._checkpoint.last_device_id += 1
        device: Row = dict.fromkeys(("mac", "vendor", "host_name", "first_answer", "is_new"))
        device |= {"id": self._checkpoint.last_device_id, "address": address, "days": 0}
        device |= {"first_seen": time, "last_seen": time, "is_learning": True, "relearn_until": 0}
        self.devices[device["id"]] = device
        return device

    def _add_lease(
        self, address: str, time: float, device: Row, mac: str | None = None, is_dhcp: bool = False
    ) -> None:
        lease = {"address": address, "start": time, "device": device["id"], "mac": mac}
        lease |= {"is_dhcp": is_dhcp, "is_retired": False, "last_seen": time, "days": 0}
        self._index_lease(lease)
        if _is_primary(lease) or not _is_primary(device):
            device["address"] = address

    def _index_lease(self, lease: Row) -> None:
        self.leases.append(lease)
        self._by_address[lease["address"]].append(lease)
        self._by_mac[lease["mac"]].append(lease)


def _is_primary(row: Row) -> bool:
    """Return whether the row's address is IPv4 and not link-local."""
    return ":" not in row["address"] and not row["address"].startswith("169.254.")


def _is_random(mac: str | None) -> bool:
    """Return whether `mac` is locally administered, as the private MACs of phones are."""
    return bool(mac and mac[1] in "26ae")
