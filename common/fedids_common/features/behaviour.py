"""Behaviour features. They use no address or timestamp, so they generalise to other networks."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import polars as pl

from fedids_common.features.base import FeatureExtractor
from fedids_common.tensors import Array
from fedids_flows.networks import NON_PUBLIC_PATTERN
from fedids_flows.operations import find_distinct_rows

# Amounts are log-scaled, and clipped where larger values add no information.
_LOG_LIMIT = 21.0
_LOG_STEP = math.log(2)
_AMOUNTS = {"packets sent": pl.col("orig_pkts"), "packets received": pl.col("resp_pkts")}
_ZEEK_AMOUNTS = {
    "duration": pl.col("duration") * 1000,
    "payload sent": pl.col("orig_bytes"),
    "payload received": pl.col("resp_bytes"),
    "bytes sent": pl.col("orig_ip_bytes"),
    "bytes received": pl.col("resp_ip_bytes"),
    "size of packets sent": pl.col("orig_ip_bytes") / pl.col("orig_pkts").clip(1),
    "size of packets received": pl.col("resp_ip_bytes") / pl.col("resp_pkts").clip(1),
}

# Standard services in IANA's registry. For ICMP, Zeek's ports are type and code instead.
_PORTS = {
    "FTP": (20, 21),
    "SSH": (22,),
    "Telnet": (23,),
    "mail": (25, 110, 143, 465, 587, 993, 995),
    "DNS": (53, 853),
    "DHCP": (67, 68, 546, 547),
    "HTTP": (80,),
    "alternate HTTP": (591, 8008, 8080),
    "NTP": (123,),
    "Windows sharing": (135, 137, 138, 139, 445),
    "HTTPS": (443,),
    "IRC": (194, 6665, 6666, 6667, 6668, 6669, 6697),
    "MQTT or CoAP": (1883, 8883, 5683, 5684),
    "discovery": (1900, 3702, 5353, 5355),
}
_RANGES = {"system": (0, 1023), "registered": (1024, 49151), "dynamic": (49152, 65535)}
# The 16 bits of the port number distinguish the ports that are not listed above.
_PORT_BITS = ("the port's number",) * 16

_PROTOCOLS = ("tcp", "udp", "icmp")
_FLAGS = (
    *(f"protocol {name.upper()}" for name in _PROTOCOLS),
    *(f"{name} port" for name in _PORTS),
    *(f"port in the {name} range" for name in _RANGES),
    "public destination",
)

_PORT_AND_IS_PUBLIC = (
    pl.col("id.resp_p").fill_null(-1),
    ~pl.col("id.resp_h").str.contains(NON_PUBLIC_PATTERN).fill_null(True),
)

_STATES = {
    "S0": "no answer",
    "S1": "connection left open",
    "SF": "normal close",
    "REJ": "connection rejected",
    "S2": "closed by the source only",
    "S3": "closed by the destination only",
    "RSTO": "reset by the source",
    "RSTR": "reset by the destination",
    "RSTOS0": "reset before an answer",
    "RSTRH": "answered and reset with no request",
    "SH": "half open and closed by the source",
    "SHR": "half open and closed by the destination",
    "OTH": "no handshake seen",
}
_HISTORY = {
    "s": "SYN",
    "h": "SYN-ACK",
    "a": "ACK",
    "d": "data",
    "f": "FIN",
    "r": "reset",
    "c": "bad checksum",
    "t": "retransmission",
}
_ENDS = ("source", "destination")
_SERVICES = ("dhcp", "dns", "http", "irc", "ssh", "ssl")
_ZEEK_FLAGS = (
    *(f"{description} ({state})" for state, description in _STATES.items()),
    *(f"{event} from the {end}" for event in _HISTORY.values() for end in _ENDS),
    *(f"{name.upper()} traffic" for name in _SERVICES),
)


# A flow's flags are the bits of one integer, in the order of their names. The text columns have few
# distinct combinations, so the bits are computed in Python once for each combination.
@lru_cache(maxsize=4096)
def _encode_text_flags(proto: str, state: str = "", history: str = "", service: str = "") -> int:
    flags = (
        *(proto == name for name in _PROTOCOLS),
        *[False] * (len(_FLAGS) - len(_PROTOCOLS)),
        *(state == name for name in _STATES),
        *(case in history for letter in _HISTORY for case in (letter.upper(), letter)),
        *(name in service for name in _SERVICES),
    )
    return sum(flag << bit for bit, flag in enumerate(flags))


@cache
def _build_port_table() -> Array:
    """Return the flag bits of each port. The last entry is for flows without a port."""
    bits = np.zeros(65537, np.uint64)
    spans = (slice(low, high + 1) for low, high in _RANGES.values())
    for bit, ports in enumerate((*map(list, _PORTS.values()), *spans), len(_PROTOCOLS)):
        bits[ports] |= np.uint64(1 << bit)  # type: ignore[call-overload]
    return bits


def _encode_flags(flows: pl.DataFrame, text_columns: list[str]) -> tuple[Array, Array]:
    """Return each flow's flag bits, and its TCP or UDP destination port (otherwise 0)."""
    indices, inverse = find_distinct_rows(text := flows[text_columns])
    rows = text[indices].rows()
    distinct_bits = [_encode_text_flags(*(cell or "" for cell in row)) for row in rows]
    bits = np.array(distinct_bits, np.uint64)[inverse]
    ports, is_public = (column.to_numpy() for column in flows.select(_PORT_AND_IS_PUBLIC))
    ports = np.where(bits & np.uint64(0b11), ports, -1)
    bits = bits | _build_port_table()[ports] | is_public * np.uint64(1 << len(_FLAGS) - 1)
    return np.asarray(bits, "<u8"), ports.clip(0).astype("<u2")


def round_amounts(x: Array, names: Sequence[str]) -> None:
    """Round each amount in `x`, whose columns are `names`, in place to a power of two.

    Every message is then a function of rounded values. Sums alone hide nothing: the mean of a
    repeated flow is that flow, and the covariance with a rare flag singles out its flows.
    """
    pairs = zip(names, _AMOUNTS | _ZEEK_AMOUNTS, strict=False)
    amounts = x[..., : sum(name == expected for name, expected in pairs)]
    amounts[:] = np.rint(amounts / _LOG_STEP) * _LOG_STEP


def _make_extractor(
    columns: str, amounts: dict[str, pl.Expr], flags: tuple[str, ...]
) -> FeatureExtractor:
    expressions = [value.cast(pl.Float32).alias(name) for name, value in amounts.items()]
    text_columns = [n for n in ("proto", "conn_state", "history", "service") if n in columns]

    def extract_features(flows: pl.DataFrame) -> Array:
        x = np.empty((len(flows), len(limits)), np.float32)
        values = np.fmax(flows.select(expressions).to_numpy(), 0)  # which also maps null to 0
        x[:, : len(amounts)] = np.minimum(np.log1p(values), _LOG_LIMIT)
        bits, ports = (array.view(np.uint8) for array in _encode_flags(flows, text_columns))
        x[:, len(amounts) : -16] = np.unpackbits(bits.reshape(-1, 8), 1, len(flags), "little")
        x[:, -16:] = np.unpackbits(ports.reshape(-1, 2), 1, 16, "little")
        return x

    limits = np.array([_LOG_LIMIT] * len(amounts) + [1.0] * (len(flags) + 16))
    names = *amounts, *flags, *_PORT_BITS
    return FeatureExtractor(tuple(columns.split()), names, limits, extract_features)


_COLUMNS = "id.resp_h id.resp_p proto orig_pkts resp_pkts"
_ZEEK_COLUMNS = (
    f"{_COLUMNS} service duration conn_state history "
    "orig_bytes resp_bytes orig_ip_bytes resp_ip_bytes"
)

BASIC = _make_extractor(_COLUMNS, _AMOUNTS, _FLAGS)  # every flow exporter has these columns
BEHAVIOUR = _make_extractor(_ZEEK_COLUMNS, _AMOUNTS | _ZEEK_AMOUNTS, _FLAGS + _ZEEK_FLAGS)

# The columns that each feature is computed from.
FEATURE_COLUMNS: dict[str, list[str]] = {
    **{name: value.meta.root_names() for name, value in (_AMOUNTS | _ZEEK_AMOUNTS).items()},
    **{name: ["id.resp_p", "proto"] for name in (*_FLAGS, *_PORT_BITS)},
    **{name: ["proto"] for name in _FLAGS[: len(_PROTOCOLS)]},
    _FLAGS[-1]: ["id.resp_h"],
    **{name: ["history"] for name in _ZEEK_FLAGS},
    **{name: ["conn_state"] for name in _ZEEK_FLAGS[: len(_STATES)]},
    **{name: ["service"] for name in _ZEEK_FLAGS[-len(_SERVICES) :]},
}
