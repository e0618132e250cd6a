"""The controllers and infected devices that a firewall should block."""

import time
from typing import Literal, NamedTuple

from fedids_base.errors import FedidsError
from fedids_common.intel import CONTROLLER_TTL_SECONDS, is_public_host
from fedids_detection.cases.details import (
    get_case_details,
    list_infected_addresses,
    read_host_states,
)
from fedids_detection.store import SensorStore, parse_address
from fedids_detection.times import DAY, format_timestamp

# A site that has called a received controller without a standing finding has exempted it, through
# its allowlist, a harmless verdict or wide use.
_SELECT_RECEIVED = """SELECT peer, until FROM controllers WHERE peer NOT IN (
    SELECT host FROM (SELECT address AS host, device FROM contacts
        UNION SELECT name, device FROM contacts)
    WHERE host NOTNULL AND device NOT IN (SELECT device_id FROM cases WHERE state = 'infected')
    EXCEPT SELECT indicator FROM findings WHERE state != 'harmless')"""
_SELECT_CASES = """SELECT DISTINCT case_id FROM findings WHERE state = 'infected'
    OR state = 'cleaned' AND case_id IN (SELECT case_id FROM verdicts WHERE time > ?)"""


class BlocklistEntry(NamedTuple):
    kind: Literal["controller", "device"]
    host: str  # an address, or a controller's name
    until: float


def build_blocklist(store: SensorStore, site: str | None, lifetime: float) -> list[BlocklistEntry]:
    """Return entries that expire within `lifetime` seconds.

    Sites reuse private addresses, so a server adds the entries from cases only for one `site`.
    """
    now, expiries = time.time(), dict[tuple[Literal["controller", "device"], str], float]()
    # The addresses of a site's devices are only as recent as its last report.
    sql = "SELECT reported FROM sites WHERE name = ?"
    if not (reported := (store.is_fleet and store.query_value(sql, (site,))) if site else now):
        raise FedidsError(f"--site {site!r} is not a site that forwards cases to this --state.")
    with store.snapshot():
        entries = [BlocklistEntry("controller", *row) for row in store.query(_SELECT_RECEIVED)]
        for (case_id,) in store.query(_SELECT_CASES, (now - CONTROLLER_TTL_SECONDS,)):
            if case_id.partition("@")[2] == (site or ""):
                entries += _list_controllers(store, case_id)
                for address in list_infected_addresses(store, case_id):
                    entries.append(BlocklistEntry("device", address, reported + max(lifetime, DAY)))
    for kind, host, until in entries:  # Forwarded values are validated, since they become rules.
        is_valid = parse_address(host) == host if kind == "device" else is_public_host(host)
        if is_valid and "%" not in host and until >= now + 1:
            expiries[kind, host] = max(min(until, now + lifetime), expiries.get((kind, host), 0))
    return [BlocklistEntry(*key, until) for key, until in sorted(expiries.items())]


def format_text(entries: list[BlocklistEntry]) -> str:
    lines = (f"{host} # {kind} until {format_timestamp(until)}\n" for kind, host, until in entries)
    return "".join(lines)


def format_nftables(entries: list[BlocklistEntry]) -> str:
    """Return a script for `nft -f` that replaces the elements of four sets, and adds no rule."""
    names = (entry.host for entry in entries if not parse_address(entry.host))
    lines = [f"# {name} is a name, which nftables cannot match." for name in names]
    lines.append("add table inet fedids")
    for kind in ("controller", "device"):
        for version in (4, 6):
            name = f"inet fedids {kind}s_v{version}"
            lines.append(f"add set {name} {{ type ipv{version}_addr; flags timeout; }}")
            lines.append(f"flush set {name}")
            for entry in entries:
                is_member = entry.kind == kind and (":" in entry.host) == (version == 6)
                if is_member and parse_address(entry.host):
                    days, seconds = divmod(max(1, round(entry.until - time.time())), 86400)
                    lines.append(f"add element {name} {{ {entry.host} timeout {days}d{seconds}s }}")
    return "\n".join(lines) + "\n"


def _list_controllers(store: SensorStore, case_id: str) -> list[BlocklistEntry]:
    details = get_case_details(store, case_id)
    withdrawn = {host for verdict in details.verdicts for host in verdict.withdrawn.split()}
    decided_at = max((verdict.time for verdict in details.verdicts), default=0)
    # A host that is in an open finding, and in no confirmed one, is undecided.
    decided = {
        h
        for h in details.shareable
        if read_host_states(store, case_id, h) - {"harmless"} != {"open"}
    }
    hosts = decided - withdrawn | {*details.shared}
    return [BlocklistEntry("controller", h, decided_at + CONTROLLER_TTL_SECONDS) for h in hosts]
