"""Traffic that an operator vouches for. It is still scored and recorded, but is no evidence."""

import ipaddress
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from polars import col

from fedids_common.tensors import Array
from fedids_flows.conversion.values import format_cell
from fedids_flows.networks import (
    Network,
    NetworkSet,
    is_address_like,
    parse_domain,
    parse_list,
    parse_network,
    read_list_text,
    split_port,
)

log = logging.getLogger(__name__)
_ANY = "*"
_PROTOCOLS = ("tcp", "udp", "icmp")
_PORT_COUNT = 65537  # the last stands for an unset port
_SERVICE_COUNT = (len(_PROTOCOLS) + 1) * _PORT_COUNT
_REMEDY = "write [DEVICE] PEER [PORT[-PORT]] [tcp|udp] a line, with `any` for every peer"


class AllowRule(NamedTuple):
    device: Network | str
    peer: Network | str  # a network, a domain or _ANY
    services: list[tuple[int, int]]  # ranges of protocol index * _PORT_COUNT + port


class Allowlist:
    """The rules are indexed by device and peer, so matching takes no longer with more of them."""

    def __init__(self, rules: Iterable[AllowRule]) -> None:
        pairs: dict[tuple[str, str], int] = {}
        ranges, networks = [(-1, -1)], set()
        for device, peer, services in rules:
            offset = pairs.setdefault((str(device), str(peer)), len(pairs)) * _SERVICE_COUNT
            ranges += [(offset + first, offset + last) for first, last in services]
            networks |= {end for end in (device, peer) if not isinstance(end, str)}
        self._pairs = pl.DataFrame(list(pairs), ["device", "peer"], orient="row")
        self._pairs = self._pairs.with_columns(offset=pl.int_range(len(pairs)) * _SERVICE_COUNT)
        self._starts, ends = np.array(sorted(ranges)).T.copy()
        self._ends = np.maximum.accumulate(ends)  # so that one search settles nested ranges
        self._networks, self._keys = NetworkSet(networks), {end for pair in pairs for end in pair}
        self._prefixes = {(network.version, network.prefixlen) for network in networks}
        self._get_keys = lru_cache(2**16)(self._find_keys)

    def __bool__(self) -> bool:
        return bool(self._keys)

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> Self:
        return cls(rule for line in _read_lines(paths, _parse_line) for rule in line)

    def match(self, rows: pl.DataFrame) -> Array:
        """Return which of `rows` a rule allows."""
        is_allowed = np.zeros(len(rows), bool)
        if not self:
            return is_allowed
        protocol = col("proto").replace_strict(_PROTOCOLS, range(3), default=len(_PROTOCOLS))
        service = protocol * _PORT_COUNT + col("id.resp_p").fill_null(_PORT_COUNT - 1)
        rows = rows.select("address", "name", service=service, source="id.orig_h").with_row_index()
        devices = pl.concat(
            [self._index(rows["source"]), rows[["source"]].unique().with_columns(peer=pl.lit(_ANY))]
        ).rename({"peer": "device"})
        devices = devices.join(self._pairs, "device", "semi")
        rows = rows.join(devices, "source")
        peers = [rows.join(self._index(rows[name]), name) for name in ("address", "name")]
        matches = pl.concat([*peers, rows.with_columns(peer=pl.lit(_ANY))])
        pair = ["device", "peer"]
        matches = matches["index", "service", *pair].join(self._pairs, pair)
        points = (matches["offset"] + matches["service"]).to_numpy()
        is_inside = points <= self._ends[self._starts.searchsorted(points, "right") - 1]
        is_allowed[matches["index"].to_numpy()[is_inside]] = True
        return is_allowed

    def _index(self, values: pl.Series) -> pl.DataFrame:
        """Pair each distinct address or name in `values` with each entry that contains it."""
        values, is_name = values.drop_nulls().unique(), values.name == "name"
        values = values if is_name else values.filter(self._networks.contains(values))
        pairs = [(value, key) for value in values for key in self._get_keys(value, is_name)]
        return pl.DataFrame(pairs, {values.name: pl.String, "peer": pl.String}, orient="row")

    def _find_keys(self, value: str, is_name: bool) -> set[str]:
        if is_name:
            suffixes = (value.split(".", depth)[-1] for depth in range(value.count(".")))
            return {suffix for suffix in suffixes if "/" not in suffix} & self._keys
        version = 6 if ":" in value else 4
        lengths = (length for own, length in self._prefixes if own == version)
        return {str(ipaddress.ip_network((value, n), strict=False)) for n in lengths} & self._keys


def normalize_allowlists(paths: Sequence[Path]) -> str:
    """Return the rules in `paths`, validated, as one list without comments or titles."""

    def format_line(words: list[str]) -> str:
        _parse_line(words)
        return " ".join(words) + "\n"

    return "".join(_read_lines(paths, format_line))


def _read_lines[T](paths: Sequence[Path], parse: Callable[[list[str]], T]) -> list[T]:
    return [line for p in paths for line in parse_list(read_list_text(p), p, parse, _REMEDY)]


def _parse_line(words: list[str]) -> list[AllowRule]:
    ends: list[Network | str] = []
    ports, protocols = [], []
    for word in (part for text in words if text != "->" for part in split_port(text)):
        if word.lower() in ("any", _ANY):
            ends.append(_ANY)
        elif domain := parse_domain(word):
            ends.append(domain)
        elif is_address_like(word):
            ends.append(_parse_host_or_network(word))
        else:
            for part in filter(None, word.lower().split("/")):
                match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5})|\.0)?", part, re.ASCII)
                if match and int(match[1]) <= int(match[2] or match[1]) <= 65535:
                    ports.append((int(match[1]), int(match[2] or match[1])))
                elif part in _PROTOCOLS:
                    protocols.append(_PROTOCOLS.index(part))
                elif part not in ("any", _ANY):
                    raise ValueError(f"{format_cell(part)} is no address, name, port or protocol")
    # After the first end, `any` stands for a port or a protocol.
    ends = ends[:1] + [end for end in ends[1:] if end != _ANY]
    is_domain = bool(ends) and isinstance(ends[0], str) and ends[0] != _ANY
    if not 1 <= len(ends) <= 2 - is_domain:
        raise ValueError("it needs one peer, perhaps after one device's address")
    offsets = (protocol * _PORT_COUNT for protocol in protocols or range(len(_PROTOCOLS) + 1))
    ranges = product(offsets, ports or [(0, _PORT_COUNT - 1)])
    services = [(offset + first, offset + last) for offset, (first, last) in ranges]
    if len(ends) == 2:
        return [AllowRule(ends[0], ends[1], services)]
    as_device = [] if isinstance(ends[0], str) else [AllowRule(ends[0], _ANY, services)]
    return [AllowRule(_ANY, ends[0], services), *as_device]  # a network matches either end


def _parse_host_or_network(word: str) -> Network:
    """Read 192.168.1.20/24, as `ip addr` prints it, as one host rather than as 256."""
    network, host = parse_network(word), parse_network(word.partition("/")[0])
    if host[0] == network[0]:
        return network
    log.warning("The allowlist's %s is read as one host; for its network, write %s.", word, network)
    return host
