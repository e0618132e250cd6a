"""The columns that follow from one record alone."""

import ipaddress
import operator
from collections.abc import Callable
from functools import cache, lru_cache, reduce

import polars as pl
from polars import col

from fedids_base.errors import FedidsError
from fedids_detection.enrichment.domains import classify_name
from fedids_detection.times import DAY
from fedids_flows.networks import NON_PUBLIC_PATTERN, get_subnet
from fedids_flows.schema import FLOW_COLUMNS, SITE_COLUMNS

REQUIRED_COLUMNS = ("ts", "id.orig_h", "id.resp_h", "id.resp_p", "proto")
NAME_LEAD = 10  # seconds by which a name may follow its connection's start, as in TLS and HTTP
# Standard services that ordinary clients use on the Internet all day.
STANDARD_PORTS = (
    *(53, 853, 123, 80, 443),  # names, time and the web
    *(110, 143, 465, 587, 993, 995),  # mail clients
    *(1883, 8883, 5671, 5683, 5684, 5222, 5223, 5228),  # messaging and push
    *(3478, 5349, 5060, 5061, 500, 4500, 1194),  # calls and VPNs
)
_DISCOVERY_PORTS = (1900, 3702, 5353, 5355)
_ECHO_TYPES = (8, 128)  # of ICMP, which Zeek logs as the source port
FAKE_IP_PREFIXES = ("198.18.", "198.19.")  # a fake-IP proxy maps each Internet host to one of these
_NAT64_PREFIX = "64:ff9b:"
_MULTICAST_PATTERN = r"^(2(2[4-9]|[3-5]\d)\.|ff\w\w:)"

_SOURCE, _SOURCE_PORT, _PORT = col("id.orig_h"), col("id.orig_p"), col("id.resp_p")
_TCP, _UDP, _HISTORY, _STATE = col("tcp"), col("udp"), col("history"), col("conn_state")
# The time by which records are ordered, since Zeek logs a flow when it ends.
FLOW_END = col("ts") + col("duration").fill_null(0).clip(0, 365 * DAY)
NAME_END = pl.max_horizontal(col("ts") - NAME_LEAD, col("ts") // DAY * DAY)
_PORT_COUNT = 65536


def require_columns(flows: pl.DataFrame) -> None:
    if missing := [column for column in REQUIRED_COLUMNS if column not in flows.columns]:
        raise FedidsError(
            f"Alerts need columns that the data lacks ({', '.join(missing)}); name them with "
            "--column, or score a table that is not a flow log with `fedids evaluate`."
        )


def hash_columns(*names: str) -> pl.Expr:
    """Return a 64-bit hash of the columns `names`, which stands for them in joins and groups."""
    return reduce(operator.xor, (col(name).hash(seed) for seed, name in enumerate(names, 1)))


def map_distinct(
    values: pl.Series, function: Callable[[str], object], dtype: type[pl.DataType] = pl.String
) -> pl.Series:
    """Apply `function` once to each distinct element of `values`. Null stays null."""
    distinct = values.drop_nulls().unique()
    results = pl.Series("result", [function(value) for value in distinct.to_list()], dtype)
    return _join_distinct(values, pl.DataFrame([distinct, results]))["result"]


def select_distinct(values: pl.Series, **expressions: pl.Expr) -> pl.DataFrame:
    """Evaluate `expressions` of the column `values` once for each of its distinct elements."""
    return _join_distinct(values, values.unique().to_frame().with_columns(**expressions))


def decode_nat64(addresses: pl.Series) -> pl.Series:
    """Replace each of `addresses` under a well-known NAT64 prefix with its IPv4 address."""
    if not addresses.str.starts_with(_NAT64_PREFIX).any():
        return addresses
    return map_distinct(addresses, _decode_nat64_address).alias(addresses.name)


@lru_cache(maxsize=2**14)
def get_network(address: str) -> str:
    """Return the peer of a nameless `address`: its /24 or /64, or itself behind a fake-IP proxy."""
    return address if address.startswith(FAKE_IP_PREFIXES) else get_subnet(address)


def add_missing_columns(rows: pl.DataFrame) -> pl.DataFrame:
    columns = (FLOW_COLUMNS | SITE_COLUMNS).items()
    missing = {name: pl.lit(None, dtype) for name, dtype in columns if name not in rows}
    return rows.drop("label", "family", strict=False).with_columns(**missing)


def add_common_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Add to flows or name records the columns that both kinds have."""
    rows = add_missing_columns(rows)
    is_tcp, is_udp = (col("proto").eq_missing(proto) for proto in ("tcp", "udp"))
    services = rows.select(service=_PORT.fill_null(0) + is_udp.cast(pl.Int64) * _PORT_COUNT)
    labels = pl.lit(_get_port_labels().gather(services["service"], null_on_oob=True))
    return rows.with_columns(
        *select_distinct(
            rows["id.orig_h"],
            private_source=_SOURCE.str.contains(NON_PUBLIC_PATTERN),
            ipv6=_SOURCE.str.contains(":", literal=True),
        ),
        tcp=is_tcp,
        udp=is_udp,
        port=pl.when(is_tcp | is_udp).then(labels).otherwise(col("proto").fill_null("unknown")),
        address=decode_nat64(rows["id.resp_h"]),
    )


def enrich_names(names: pl.DataFrame) -> pl.DataFrame:
    names = add_common_columns(names)
    distinct = names["name"].drop_nulls().unique()
    schema = {"peer": pl.String, "is_public_name": pl.Boolean, "is_list_query": pl.Boolean}
    columns = zip(*map(classify_name, distinct.to_list()), strict=True) if len(distinct) else ()
    table = pl.DataFrame(list(map(list, columns)), schema, orient="col").with_columns(distinct)
    identity = "ts", "uid", "id.orig_h", "log", "name", "answers", "mac"
    names = names.with_columns(
        *_join_distinct(names["name"], table), digest=hash_columns(*identity), failed=False
    )
    # The `name` of an ARP request is an address, which has no domain.
    return names.with_columns(peer=pl.when(col("log") == "arp").then("address").otherwise("peer"))


def classify_peers(flows: pl.DataFrame) -> pl.DataFrame:
    """Return `private_peer`, `is_multicast`, `subnet` and `network` for each of `flows`."""
    distinct, address = flows["address"].unique(), col("address")
    subnets = distinct.str.strip_chars_end("0123456789") + "0/24"
    if len(ipv6 := distinct.str.contains(":", literal=True).arg_true()):
        subnets.scatter(ipv6, [get_network(host) for host in distinct.gather(ipv6)])
    is_private = address.str.contains(NON_PUBLIC_PATTERN)
    is_fake = pl.any_horizontal(map(address.str.starts_with, FAKE_IP_PREFIXES))
    table = distinct.to_frame().with_columns(
        private_peer=is_private,
        is_multicast=address.str.contains(_MULTICAST_PATTERN),
        ends_in_255=is_private & address.str.ends_with(".255"),
        subnet=subnets,
        network=pl.when(is_fake).then(address).otherwise(subnets),
    )
    peers = _join_distinct(flows["address"], table)
    if len(indices := peers.drop_in_place("ends_in_255").arg_true()):
        is_broadcast = flows[indices].select(_is_broadcast()).to_series()
        peers = peers.with_columns(peers["is_multicast"].scatter(indices, is_broadcast))
    return peers


def enrich_flows(flows: pl.DataFrame) -> pl.DataFrame:
    """Add the state of each connection, and `is_unicast` for the flows that can be evidence."""
    flows = add_common_columns(flows)
    events = {"has_syn": "S", "has_ack": "S.*[AD]", "sent_syn_ack": "H", "got_syn_ack": "h"}
    # Zeek lists every protocol that it recognized in a flow.
    services = {name: rf"(^|,){name}(,|$)" for name in ("ssl", "irc", "http")}
    flows = flows.with_columns(
        *classify_peers(flows),
        *select_distinct(
            flows["history"], **{k: _HISTORY.str.contains(v) for k, v in events.items()}
        ),
        *select_distinct(
            flows["service"],
            **{k: col("service").fill_null("").str.contains(v) for k, v in services.items()},
        ),
    )
    is_icmp = col("proto").eq_missing("icmp")
    # Without its SYN, a row is a later piece of a connection, and Zeek may have it reversed.
    opening = ~_TCP | col("syn").fill_null(_STATE.ne_missing("OTH"))
    from_service = (_SOURCE_PORT < 1024) | _SOURCE_PORT.is_in([*STANDARD_PORTS, *_DISCOVERY_PORTS])
    is_reversed = from_service & (_PORT >= 1024) & ~col("standard_port")
    silent = (col("resp_pkts") == 0).fill_null(_STATE == "S0") & (~is_icmp | col("ping"))
    # A source that acknowledges or sends data was answered, even if the sensor missed the answer.
    acknowledged = col("has_ack").fill_null(_STATE.is_in(["S1", "S2", "RSTO"]))
    one_sided = (silent & _TCP & acknowledged).fill_null(False)
    # In a log without states, one packet each way is too few for a handshake.
    single_exchange = _TCP & (col("orig_pkts") == 1) & (col("resp_pkts") == 1)
    flags = {
        "opening": opening,
        "reply": (_UDP & is_reversed) | (~opening & (is_reversed | col("sent_syn_ack"))),
        "handshake": col("syn") & col("got_syn_ack"),
        "one_sided": one_sided,
        "silent": silent & ~one_sided,
        "refused": (_STATE == "REJ").fill_null(single_exchange),
        "is_unicast": col("ts").is_not_null()
        & ~_SOURCE.is_in(["0.0.0.0", "::"])
        & ~col("is_multicast"),
    }
    identity = "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "port", "duration", "orig_pkts"
    # Without a uid or a source port, two equal rows may well be two flows.
    is_identifiable = col("uid").is_not_null() | _SOURCE_PORT.is_not_null()
    flows = flows.with_columns(
        digest=pl.when(is_identifiable).then(hash_columns(*identity)),
        ping=is_icmp & _SOURCE_PORT.is_in(_ECHO_TYPES).fill_null(False),
        syn=col("has_syn") | _STATE.is_in(["S0", "REJ"]),
        standard_port=((_TCP | _UDP) & _PORT.is_in(STANDARD_PORTS)).fill_null(False),
    )
    return flows.with_columns(**{name: flag.fill_null(False) for name, flag in flags.items()})


def _is_broadcast() -> pl.Expr:
    """Return whether a flow is unanswered, and to the last address of a subnet with its source."""
    source, peer = _parse_ipv4(_SOURCE), _parse_ipv4(col("address"))
    is_in_subnet = (source ^ peer) < ((peer + 1) & ~peer)  # the lowest zero bit of `peer`
    return (is_in_subnet & ~_TCP & (col("resp_pkts").fill_null(0) == 0)).fill_null(False)


def _parse_ipv4(address: pl.Expr) -> pl.Expr:
    octets = address.str.split_exact(".", 3).struct
    return reduce(
        lambda a, b: a * 256 + b, (octets[i].cast(pl.Int64, strict=False) for i in range(4))
    )


def _join_distinct(values: pl.Series, table: pl.DataFrame) -> pl.DataFrame:
    rows = values.to_frame().join(
        table, values.name, "left", nulls_equal=True, maintain_order="left"
    )
    return rows.drop(values.name)


@cache
def _get_port_labels() -> pl.Series:
    ports = pl.int_range(_PORT_COUNT, eager=True).cast(pl.String)
    return pl.concat(["tcp/" + ports, "udp/" + ports], rechunk=True)


def _decode_nat64_address(address: str) -> str:
    if not address.startswith(_NAT64_PREFIX):
        return address
    try:
        return str(ipaddress.IPv4Address(ipaddress.IPv6Address(address).packed[-4:]))
    except ValueError:  # a DNS answer can be any text
        return address
