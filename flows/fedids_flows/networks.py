"""IP networks: the non-public ranges, membership tests, and the text files that list networks."""

import ipaddress
import logging
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.values import format_cell, normalize_cell
from fedids_flows.decoding import decode_text, is_binary

log = logging.getLogger(__name__)
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# Each range has a regex for the start of its addresses, since polars has no IP address type.
_PRIVATE_RANGES = {
    "10.0.0.0/8": r"10\.",
    "100.64.0.0/10": r"100\.(6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.",
    "172.16.0.0/12": r"172\.(1[6-9]|2\d|3[01])\.",
    "192.168.0.0/16": r"192\.168\.",
    "fc00::/6": r"[fF][c-fC-F]\w\w:",  # unique local, link-local and multicast
}
_NON_PUBLIC_RANGES = _PRIVATE_RANGES | {
    "0.0.0.0/8": r"0\.",
    "127.0.0.0/8": r"127\.",
    "169.254.0.0/16": r"169\.254\.",
    "224.0.0.0/3": r"2(2[4-9]|[3-5]\d)\.",  # multicast, reserved and broadcast
}
PRIVATE_NETWORKS = tuple(map(ipaddress.ip_network, _PRIVATE_RANGES))
NON_PUBLIC_NETWORKS = tuple(map(ipaddress.ip_network, _NON_PUBLIC_RANGES))
NON_PUBLIC_PATTERN = f"^(::|{'|'.join(_NON_PUBLIC_RANGES.values())})"  # also matches :: and ::1

MAX_LIST_BYTES = 16 << 20
_DOMAIN = re.compile(r"(?:\*?\.)?((?:[a-z0-9_-]+\.)+(?:[a-z]{2,}|xn--[a-z0-9-]+))\.?")
# Deliberately loose: a mistyped address must be reported, not ignored as a title.
_ADDRESS_LIKE = re.compile(
    r"\w+\.\w+\.\w+\.\d|\d\.\w+\.\w+\.|^\d{3}\.\d+\.\d+(/|$)|::|(:\w+){4}|^(?i:any|\*)$"
)
# Such a line may be a title, but is more likely an entry in an unsupported syntax.
_LEADING_DOMAIN = re.compile(r"""["'|]*(\w+://)?[\w.*-]+\.[a-z]{2,}\b""", re.IGNORECASE)
_DOMAIN_IN_PROSE = re.compile(r"[a-z]{3}:? ([\w-]+\.)+[a-z]{2,}\b", re.IGNORECASE)


class NetworkSet:
    def __init__(self, networks: Iterable[Network]) -> None:
        spans: dict[int, list[tuple[int, int]]] = {4: [(-1, -1)], 6: [(-1, -1)]}
        for network in networks:
            spans[network.version].append((int(network[0]), int(network[-1])))
        # With the running maximum of the ends, one binary search also handles nested networks.
        v4, v6 = np.array(sorted(spans[4])), np.array(sorted(spans[6]), object)
        self._v4 = v4[:, 0].copy(), np.maximum.accumulate(v4[:, 1])
        self._v6 = v6[:, 0].tolist(), np.maximum.accumulate(v6[:, 1])

    def contains(self, addresses: pl.Series) -> pl.Series:
        """Return a membership mask for the canonical `addresses`, in which null gives False."""
        distinct = addresses.drop_nulls().unique()
        is_v6 = distinct.str.contains(":", literal=True)
        v4, v6 = distinct.filter(~is_v6), distinct.filter(is_v6)
        octets = v4.str.split_exact(".", 3).struct.unnest().cast(pl.Int64).to_numpy()
        integers = octets @ 256 ** np.arange(3, -1, -1)
        starts, ends = self._v4
        members = v4.filter(integers <= ends[starts.searchsorted(integers, "right") - 1])
        if len(v6) and len(self._v6[0]) > 1:
            members.append(v6.filter([self._contains_v6(address) for address in v6]))
        return addresses.is_in(members.implode()).fill_null(False)

    def _contains_v6(self, address: str) -> bool:
        (starts, ends), integer = self._v6, int(ipaddress.ip_address(address))
        return bool(integer <= ends[bisect_right(starts, integer) - 1])


def parse_network(text: str) -> Network:
    """Parse `text` as an address or CIDR network, or raise ValueError with a message fragment."""
    try:
        network = ipaddress.ip_network(text.strip().strip("[]"), strict=False)
    except ValueError:
        raise ValueError(f"{format_cell(text)} is not an address or a network") from None
    mapped = getattr(network.network_address, "ipv4_mapped", None)
    return ipaddress.IPv4Network((mapped, network.prefixlen - 96)) if mapped else network


def get_subnet(address: str, *, wide: bool = False) -> str:
    """Return the /24 or /64 of `address` or, if `wide`, the /16 or /48, which holds most sites."""
    if ":" in address:
        return str(ipaddress.IPv6Network((address, 48 if wide else 64), strict=False))
    return f"{address.rsplit('.', 2)[0]}.0.0/16" if wide else f"{address.rpartition('.')[0]}.0/24"


def split_port(token: str) -> list[str]:
    """Split a `token` such as a.example:80 or [::1]:80 into host and port; else return [token]."""
    match = re.fullmatch(r"([\d./]+|\[.+\]|[\w.*-]+\.\w+):(\d.*)", token)
    return list(match.groups()) if match else [token]


def is_address_like(token: str) -> bool:
    return bool(_ADDRESS_LIKE.search(token))


def parse_domain(token: str) -> str | None:
    match = _DOMAIN.fullmatch(token.lower()) if len(token) < 256 else None
    return match[1] if match else None


def read_list_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_LIST_BYTES + 1)
    if len(content) > MAX_LIST_BYTES:
        raise FedidsError(
            f"{path} is over {MAX_LIST_BYTES >> 20} MiB; split it into several files."
        )
    if is_binary(content):
        raise FedidsError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8.")
    return decode_text(content)


def parse_list[T](
    content: str,
    path: Path,
    parse_entry: Callable[[list[str]], T],
    remedy: str,
    errors: list[str] | None = None,
) -> list[T]:
    """Apply `parse_entry` to the tokens of each line of `content`, except comments and titles.

    An invalid line raises an error or, if `errors` is given, is described there and skipped.
    """
    entries: list[T] = []
    titles: list[list[str]] = []
    for line_number, line in enumerate(content.splitlines(), 1):
        text = (normalize_cell(line.partition("#")[0]) or "").replace("[.]", ".")
        tokens = re.findall(r"""[^\s,;|"'\x00\x1a]+""", text)
        if not tokens or tokens in titles:
            continue
        try:
            entries.append(parse_entry(tokens))
        except ValueError as error:
            if entries or len(titles) > 20 or any(map(is_address_like, tokens)):
                if errors is None:
                    raise FedidsError(f"{path}, line {line_number}: {error}; {remedy}.") from None
                errors.append(f"line {line_number}: {error}")
                continue
            if _LEADING_DOMAIN.match(text):
                log.warning("Ignored %s, line %d: %s; %s.", path, line_number, error, remedy)
            titles.append(tokens)
        else:
            if len(entries) == 1 and _DOMAIN_IN_PROSE.search(text, len(tokens[0])):
                log.warning("Read %s, line %d as an entry; put # before titles.", path, line_number)
    if titles and not entries:
        raise FedidsError(f"{path} lists no address; {remedy}.")
    return entries
