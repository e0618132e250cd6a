"""The table of signals. docs/detection.md gives the reason for each threshold."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import polars as pl
from polars import col

from fedids_detection.times import DAY, HOUR, MINUTE

# `calls` are the flows that no attack explains, with the model's scores. `conversations` are
# the calls after which the conversation model's score is over its threshold.
type EventType = Literal["flows", "calls", "conversations", "names", "external", "history"]
CONNECTION = ("id.orig_p", "address", "port")
NEW_PEER_CALLS = 20
MIN_POOL_PEERS = 3  # in a finding's evidence, for it to cover every nameless host on their port


@dataclass(frozen=True)
class Signal:
    """A rule that fires when a device's hits on one key reach `threshold` within `window`.

    A finding then absorbs the later hits of its whole `family` that are in its scope. Families
    are evaluated in table order, and no later family sees a row that an earlier one absorbed.
    """

    name: str
    number: int  # part of EVE's signature_id, so never reused
    title: str
    template: str  # of the finding's reason
    hit: pl.Expr
    family: str
    scope: tuple[str, ...]  # a finding covers each value of these columns in its evidence
    key: tuple[str, ...] | None = None  # what hits must have in common, if not `scope`
    threshold: int = 1
    window: int = DAY
    unit: tuple[str, ...] = CONNECTION  # rows that are equal in these columns are one hit
    min_interval: int = 0  # seconds between hits, so that a burst is one
    weight: pl.Expr | None = None  # of a hit, if not 1
    miss: pl.Expr | None = None  # similar but benign rows; hits must outnumber them 2 to 1
    pattern: Literal["regular", "scattered"] | None = None  # a further test of the hits
    event_type: EventType = "flows"

    @property
    def bit(self) -> int:
        return 1 << self.number

    @property
    def key_columns(self) -> tuple[str, ...]:
        return ("device", *(self.scope if self.key is None else self.key))

    @property
    def is_attack(self) -> bool:
        return self.event_type not in ("calls", "conversations")

    @property
    def ignores_common_peers(self) -> bool:
        return "common" in self.hit.meta.root_names()


_indicator_signal = partial(Signal, family="indicator", scope=("indicator",))
_flood_signal = partial(Signal, family="flood", scope=("address",))
_scan_signal = partial(Signal, family="scan", scope=("port", "outbound"), unit=("address",))
# `channel` is the peer, or null where nameless hosts are counted as one controller that moves.
_call_signal = partial(
    Signal, family="calls", scope=("peer", "port"), key=("channel", "port"), event_type="calls"
)

_FAILED, _STANDARD_PORT, _OUTBOUND, _TCP = (
    col("failed"),
    col("standard_port"),
    col("outbound"),
    col("tcp"),
)
_FLAGGED, _NOVEL, _NAMED, _PORT = col("flagged"), col("novel"), col("is_named"), col("id.resp_p")
_LOGIN = _OUTBOUND & _TCP & _PORT.is_in([22, 23, 445, 3389, 5900])
_TRACEROUTE = col("udp") & _PORT.is_between(33434, 33534)
_ANSWERED = ~_FAILED & ~col("baseline")
# A recursive resolver tries hundreds of name servers over an IPv6 route that is dead.
_DEAD_ROUTE = col("outage") & col("ipv6") & _PORT.is_in([53, 123])
# A device may continue its baseline conversations, and may redial while its uplink is down.
_UNUSUAL = _OUTBOUND & ~col("baseline") & ~col("outage")
# A peer that other sites have long used is not suspect, but attack signals still apply to it.
_SUSPECT = _UNUSUAL & ~col("common")
_CALLING = _SUSPECT & col("opening")
_NEW = _SUSPECT & col("is_new")
_SURPRISING = _NEW & col("required_calls").is_null()  # the device seldom meets such peers
_UNRECOGNIZED, _IRC = col("service").is_null(), col("irc")
_TLS = col("ssl") | (_UNRECOGNIZED & (_PORT == 8443))
_UNUSUAL_PORT = _TCP & ~_STANDARD_PORT & ~_TLS
# An uncalibrated model errs most on the vendor services of devices that no site has seen.
_RELIABLE = col("calibrated") | ~(_STANDARD_PORT | _TLS | _NAMED)
# Novelty against other sites' traffic added false alerts, and found no further infection.
_CALIBRATED = col("calibrated")
_PACKETS = col("orig_pkts") + col("resp_pkts")
_TINY_MESSAGES = (col("orig_bytes") + col("resp_bytes")).is_between(1, 5 * _PACKETS)
# A request without a browser's headers, as from wget, for a file the size of a small program.
_BARE_DOWNLOAD = (
    col("http") & (col("orig_bytes") <= 200) & col("resp_bytes").is_between(20_000, 2_000_000)
)
_PACKET_SIZE = col("orig_ip_bytes") / col("orig_pkts")
_KNOWN_BAD, _CONFIRMED = col("known_bad"), col("indicator").is_not_null() & ~col("known_bad")
_LOOKUP = (col("log") == "dns") & ~col("is_list_query")
# Ad blockers refuse subdomains, whereas generated names are bare domains.
_BARE_DOMAIN = col("name").str.strip_prefix("www.") == col("peer")

SIGNALS = (
    _indicator_signal(
        "known-bad", 23, "Contact with a known-bad peer",
        "called {port} of {peer}, which is listed as bad",
        _OUTBOUND & _KNOWN_BAD,
    ),
    _indicator_signal(
        "known-bad", 24, "Look-up of a known-bad name",
        "asked for {peer}, which is listed as bad",
        _KNOWN_BAD, event_type="names",
    ),
    _indicator_signal(
        "known-bad", 28, "Earlier contact with a known-bad peer",
        "had called {port} of {peer}, which has since been listed as bad",
        _KNOWN_BAD, event_type="history",
    ),
    _indicator_signal(
        "confirmed", 25, "Contact with a confirmed controller",
        "called {port} of {peer}, a confirmed controller",
        _OUTBOUND & _CONFIRMED,
    ),
    _indicator_signal(
        "confirmed", 26, "Look-up of a confirmed controller",
        "asked for {peer}, a confirmed controller",
        _CONFIRMED, event_type="names",
    ),
    _indicator_signal(
        "confirmed", 27, "Earlier contact with a confirmed controller",
        "had called {port} of {peer}, which has since been confirmed as a controller",
        _CONFIRMED, event_type="history",
    ),
    _flood_signal(
        "flood", 4, "Flood of connections",
        "opened {flows} unanswered flows to {port} of {peer} in {span}",
        _FAILED & (_OUTBOUND | _TCP),
        threshold=500, window=MINUTE, key=("address", "port"), unit=(),
    ),
    _flood_signal(
        "flood", 5, "Flood of packets",
        "sent {packets} packets to {port} of {peer} in {span}, with no answer",
        (_FAILED | ((col("proto") == "icmp") & (col("resp_pkts") == 0))) & _OUTBOUND
        & (col("orig_pkts") >= 10_000) & (col("orig_pkts") >= 2000 * col("duration")),
    ),
    _flood_signal(
        "flood", 14, "Flood from many addresses",
        "is one of {sources} sources, perhaps forged, that flooded {port} of {peer} in {span}",
        _FAILED,
        threshold=1000, window=MINUTE, key=("address", "port"), unit=("id.orig_h",),
        event_type="external",
    ),
    _scan_signal(
        "scan", 1, "Scan of many hosts",
        "tried {port} on {hosts} hosts in {span}, in vain or for remote access",
        (_FAILED & ~_STANDARD_PORT) | _LOGIN, miss=_ANSWERED & ~_STANDARD_PORT & ~_LOGIN,
        threshold=50, window=6 * HOUR,
    ),
    _scan_signal(
        "scan", 2, "Scan of many hosts on a standard port",
        "tried {port} on {hosts} hosts in {span}, in vain",
        _FAILED & _STANDARD_PORT & ~_DEAD_ROUTE, miss=_ANSWERED & _STANDARD_PORT,
        threshold=300, window=HOUR,
    ),
    _scan_signal(
        "port-sweep", 3, "Sweep of one host's ports",
        "tried {ports} ports of {peer} in {span}, in vain",
        _FAILED & ~_TRACEROUTE,
        threshold=50, window=10 * MINUTE, scope=("address",), unit=("port",),
    ),
    Signal(
        "arp-sweep", 30, "ARP sweep of the local network",
        "asked by ARP for {hosts} unused addresses in {span}",
        col("log") == "arp",
        "arp-sweep", (), threshold=50, window=10 * MINUTE, unit=("address",), event_type="names",
    ),
    Signal(
        "peer-to-peer", 18, "Peer-to-peer traffic",
        "called {hosts} nameless hosts in {span}, each on a high port of its own",
        _UNUSUAL & col("opening") & ~_NAMED & ~_STANDARD_PORT & (_PORT >= 1024) & ~_TRACEROUTE,
        "peer-to-peer", (), threshold=50, window=HOUR, unit=("port",), pattern="scattered",
    ),
    Signal(
        "generated-domains", 19, "Generated domain names",
        "looked up {domains} domains that do not exist in {span}, such as {examples}",
        _LOOKUP & col("unknown") & col("is_public_name") & _BARE_DOMAIN,
        "generated-domains", (), threshold=10, window=HOUR, unit=("peer",), event_type="names",
    ),
    Signal(
        "tunnel", 20, "Tunnel through DNS",
        "looked up {names} different long names under {domain} in {span}",
        _LOOKUP & (col("name").str.len_bytes() >= col("peer").str.len_bytes() + 45),
        "name-tunnel", ("peer",), threshold=50, window=HOUR, unit=("name",), event_type="names",
    ),
    Signal(
        "tunnel", 21, "Oversized DNS queries",
        "sent {packets} DNS queries of over 150 bytes to {peer} in {span}",
        col("udp") & (_PORT == 53) & (_PACKET_SIZE > 178),
        "dns-tunnel", (), threshold=500, window=HOUR, weight=col("orig_pkts"),
        unit=(*CONNECTION, "ts"),
    ),
    Signal(
        "tunnel", 22, "Tunnel through ping",
        "sent {bytes} in oversized pings to {peer} in {span}",
        _OUTBOUND & col("ping") & (_PACKET_SIZE > 200),
        "ping-tunnel", ("address",), threshold=1_000_000, window=6 * HOUR,
        weight=col("orig_ip_bytes"), unit=(*CONNECTION, "ts"),
    ),
    _call_signal(
        "new-peer", 15, "Repeated calls to a new peer",
        "called {port} of {peer}{in_vain} {flows} times in {span}",
        _SURPRISING & _TCP & col("opening") & (_FAILED | ~col("familiar")),
        threshold=3, min_interval=2,
    ),
    _call_signal(
        "new-peer", 16, "Many calls to a new peer",
        "called {port} of {peer}{in_vain} {flows} times in {span}",
        _NEW & col("opening"),
        threshold=NEW_PEER_CALLS, min_interval=1,
        weight=(NEW_PEER_CALLS / col("required_calls")).fill_null(1),
    ),
    _call_signal(
        "new-peer", 17, "Connection held open to a new peer",
        "kept a connection to {port} of {peer} open for {span}",
        _SURPRISING & _TCP & ~_FAILED & ~col("familiar")
        & (col("end") - pl.when("opening").then("ts").otherwise("first_seen") >= 10 * MINUTE),
    ),
    _call_signal(
        "callback", 6, "Repeated calls to an unusual port",
        "called {port} of {peer}{in_vain} {flows} times in {span}",
        _CALLING & _UNUSUAL_PORT & (_IRC | _UNRECOGNIZED),
        miss=_OUTBOUND & _TCP & ~_STANDARD_PORT & _TLS, threshold=20, min_interval=30,
    ),
    _call_signal(
        "callback", 7, "Repeated calls that nobody answers",
        "called {port} of {peer} in vain {flows} times in {span}",
        _CALLING & _TCP & ~_UNUSUAL_PORT & _FAILED & ~col("has_answered"),
        miss=_OUTBOUND & _TCP & ~_UNUSUAL_PORT & ~_FAILED, threshold=120, min_interval=30,
    ),
    _call_signal(
        "heartbeat", 8, "Command channel held open",
        "kept a connection to {port} of {peer} open for {span}, with IRC or tiny unknown messages",
        _UNUSUAL & _TCP & (col("duration") >= HOUR)
        & (_IRC | (_UNRECOGNIZED & col("handshake") & _TINY_MESSAGES & (_PORT != 1883))),
    ),
    _call_signal(
        "dropper", 13, "Downloads like a malware dropper's",
        "fetched {flows} files from {peer} in {span}, with bare requests that the classifier flags",
        _SUSPECT & _FLAGGED & _BARE_DOWNLOAD,
        threshold=5, window=HOUR, key=("port",),
    ),
    _call_signal(
        "classifier", 9, "Traffic like known malware",
        "called {port} of {peer} {flows} times in {span}, in flows that the classifier flags",
        _CALLING & _FLAGGED & _RELIABLE, miss=_SUSPECT & ~_FLAGGED & _RELIABLE, threshold=20,
    ),
    _call_signal(
        "classifier", 10, "Traffic like known malware on a standard port",
        "called {port} of {peer} {flows} times in {span}, in flows that the classifier flags",
        _CALLING & _FLAGGED & ~_RELIABLE & ~_NAMED & col("tracked"),
        miss=_SUSPECT & ~_FLAGGED & ~_RELIABLE, threshold=200, window=6 * HOUR,
    ),
    _call_signal(
        "beacon", 11, "Regular beacon",
        "called {port} of {peer} every {period} for {span}, in flows that the model doubts",
        _CALLING & _TCP & (_FLAGGED | _NOVEL) & _RELIABLE,
        threshold=12, min_interval=10, pattern="regular",
    ),
    _call_signal(
        "novelty", 12, "Traffic unlike the clean traffic",
        "sent flows unlike clean traffic to {port} of {peer} {flows} times in {span}",
        _SUSPECT & _NOVEL & _CALIBRATED, miss=_SUSPECT & ~_NOVEL & _CALIBRATED,
        threshold=20, window=6 * HOUR, min_interval=30,
    ),
    Signal(
        "conversation", 29, "Conversation like a controller's", "called {port} of {peer}",
        _UNUSUAL, "conversation", ("peer", "port"), unit=(), event_type="conversations",
    ),
)  # fmt: skip
SIGNALS_BY_NUMBER = {signal.number: signal for signal in SIGNALS}

# For each signal name: why the behaviour stands out, and what to look at next.
ADVICE = {
    "known-bad": (
        "The peer is on the site's list of known-bad peers.",
        "Check the list's source for this peer, then isolate the device.",
    ),
    "confirmed": (
        "A site of the federation found a device infected that called this peer.",
        "Isolate the device, and search its logs for when the calls began.",
    ),
    "scan": (
        "A client has a few servers on a port, while a worm tries many.",
        "Unless this is a scanner of your own, isolate it, and check the hosts that answered.",
    ),
    "port-sweep": (
        "A client knows which port it wants.",
        "Unless this is a scanner of your own, isolate it, and see which ports answered.",
    ),
    "arp-sweep": (
        "A client asks for the few neighbours that it uses, while a worm looks for all of them.",
        "Unless it discovers devices on purpose, isolate it, and see which hosts it called next.",
    ),
    "flood": (
        "Ordinary programs back off when they get no answer.",
        "Cut it off from the Internet, and look for what it was told just before.",
    ),
    "peer-to-peer": (
        "Only file sharing, some games and peer-to-peer botnets do this.",
        "Find out whether it runs such a program on purpose.",
    ),
    "generated-domains": (
        "Malware tries made-up names until one leads to its controller.",
        "Find the look-ups that did resolve in dns.log, and the connections that followed.",
    ),
    "tunnel": (
        "That is far more than the protocol needs, so it may be carrying data.",
        "Find out who runs the other end, and what the packets hold.",
    ),
    "new-peer": (
        "It had never talked to this peer before.",
        "Find out who owns the peer, and whether the device was updated or set up anew just then.",
    ),
    "callback": (
        "Bots keep redialling their controller, though so do devices whose vendor has gone.",
        "Find out whether the peer belongs to the device's vendor.",
    ),
    "heartbeat": (
        "Bots wait for orders on such connections.",
        "Find out whether the peer belongs to the device's vendor.",
    ),
    "dropper": (
        "An infection script fetches its program for one processor after another.",
        "Find the files in http.log, and who logged in to the device just before.",
    ),
    "conversation": (
        "The conversation model finds these calls more like a bot's than a healthy device's.",
        "Find out who owns the peer, and which program on the device calls it.",
    ),
    **dict.fromkeys(
        ("classifier", "beacon", "novelty"),
        (
            "The model finds these flows unlike healthy traffic.",
            "Find out who owns the peer, and see `features` for what the model noticed.",
        ),
    ),
}
