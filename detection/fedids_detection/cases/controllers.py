"""Choosing the hosts of a case that may be shared as controllers."""

from collections.abc import Iterable, Iterator, Mapping

from fedids_base.errors import FedidsError
from fedids_common.intel import is_public_host
from fedids_detection.enrichment.domains import get_peer_domain, is_public_name, is_shared_hosting
from fedids_detection.records import Flow, StoredFinding
from fedids_detection.store import parse_address
from fedids_detection.times import DAY

_CALL_SECONDS = 300  # Rows from one source port within this period are one call.
_BURST_PACKETS_PER_SECOND = 100
# The peers of these signals are victims, bystanders or resolvers.
_ATTACK_SIGNALS = (
    *("scan", "port-sweep", "arp-sweep", "flood"),
    *("peer-to-peer", "generated-domains", "tunnel"),
)
_RESOLVER_PORTS = "udp/53", "tcp/53", "tcp/853"
# Resolvers, time servers and mail servers serve everybody.
_PUBLIC_SERVICE_PORTS = *_RESOLVER_PORTS, "udp/123", "tcp/25", "tcp/465", "tcp/587"
# Vendors' services use the web, MQTT, XMPP and push ports.
_VENDOR_PORTS = (80, 443, 8443, 1883, 8883, 5222, 5223, 5228)


def parse_host(text: str) -> str:
    """Return the canonical form of the host `text`, or raise an error if it must not be shared."""
    host = parse_address(text.strip()) or text.strip().lower().removesuffix(".")
    if not _is_shareable(host):
        raise FedidsError(
            f"--share-host {text!r} is not one public host; give an address or name that is "
            "neither local, a network, nor a hosting service's own."
        )
    return host


def select_controllers(
    findings: Iterable[StoredFinding], evidence: Mapping[StoredFinding, list[Flow]]
) -> list[str]:
    """Return the hosts that the flows of `findings` mark as controllers.

    `evidence` covers all findings of the device, so that no victim of its attacks is returned.
    """
    findings = [finding for finding in findings if finding.state != "harmless"]
    cutoff = max((finding.first_seen for finding in findings), default=0) - DAY
    targets = set(_iter_attack_targets(evidence))
    certain, recent, older = set[str](), set[str](), set[str]()
    for finding in findings:
        is_listed = finding.signal_name in ("known-bad", "confirmed")
        for host, flows in _group_calls(finding, evidence[finding], targets, is_listed).items():
            services = {name for flow in flows for name in (flow["service"] or "").split(",")}
            is_nameless = not any(flow["name"] for flow in flows)
            is_unanswered = all(flow["failed"] for flow in flows)
            is_unusual = "ssl" not in services and flows[0]["id.resp_p"] not in _VENDOR_PORTS
            if is_listed or "irc" in services:
                certain.add(host)
            elif finding.first_seen >= cutoff and (is_nameless or is_unanswered or is_unusual):
                recent.add(host)
            elif is_nameless and is_unusual:
                older.add(host)
    # An older finding may be a false alert about a vendor, so it counts only as the sole candidate.
    return sorted(certain | recent or (older if len(older) == 1 else ()))


def _is_shareable(host: str) -> bool:
    if parse_address(host) or not is_public_host(host):
        return is_public_host(host)
    is_local = host.endswith(".arpa") or not (is_public_name(host) or host.endswith(".example"))
    return not (is_local or is_shared_hosting(host))


def _iter_attack_targets(evidence: Mapping[StoredFinding, list[Flow]]) -> Iterator[str]:
    """Yield each scanned port and each attacked address."""
    for finding, flows in evidence.items():
        name = finding.signal_name
        for flow in flows:
            # Such a burst is too small to be reported as a flood, but is no call to a controller.
            rate = (flow["orig_pkts"] or 0) / max(1, flow["duration"] or 0)
            if name in _ATTACK_SIGNALS or (flow["failed"] and rate >= _BURST_PACKETS_PER_SECOND):
                yield flow["port"] if name == "scan" else flow["id.resp_h"]


def _group_calls(
    finding: StoredFinding, flows: list[Flow], targets: set[str], is_listed: bool
) -> dict[str, list[Flow]]:
    """Return the flows to each shareable host that the device kept calling in `finding`."""
    calls: dict[str, list[Flow]] = {}
    for flow in flows if finding.signal_name not in _ATTACK_SIGNALS else ():
        name, address, port = flow["name"], flow["id.resp_h"], flow["port"]
        host = name if name and get_peer_domain(name) else address
        if name and port in _RESOLVER_PORTS and host == address:
            continue  # The address of a look-up is its resolver's.
        is_innocent = port in _PUBLIC_SERVICE_PORTS or targets & {port, address}
        if (is_listed or not is_innocent) and not (name and is_shared_hosting(name)):
            calls.setdefault(host, []).append(flow)
    # Among several hosts, one that was called once may be the start of a scan.
    min_calls = 1 if len({flow["name"] or flow["id.resp_h"] for flow in flows}) == 1 else 2
    return {
        host: host_flows
        for host, host_flows in calls.items()
        if len({(f["id.orig_p"], f["ts"] // _CALL_SECONDS) for f in host_flows}) >= min_calls
        and _is_shareable(host)
    }
