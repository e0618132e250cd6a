"""Indicator lists of addresses, networks and domains."""

import csv
import io
import ipaddress
import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Self

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.feeds.reader import Indicator, read_feed
from fedids_flows.networks import (
    NON_PUBLIC_NETWORKS,
    Network,
    NetworkSet,
    parse_domain,
    parse_network,
)

log = logging.getLogger(__name__)
_MIN_SUBNET_SIZE = 256  # a smaller private network identifies devices, which may be infected


class IndicatorSet:
    """A set of networks and domains, in which a domain also matches its subdomains."""

    def __init__(self, feeds: dict[Path, list[Indicator]] | None = None) -> None:
        self.feeds = feeds or {}
        self._indicators: dict[Network | str, Indicator] = {}
        for indicator in chain.from_iterable(self.feeds.values()):
            first = self._indicators.setdefault(indicator.peer, indicator)
            if indicator.family and not first.family:
                self._indicators[indicator.peer] = indicator
        self.entries = list(self._indicators)
        self.networks = NetworkSet(entry for entry in self.entries if not isinstance(entry, str))
        self._domains = {entry for entry in self.entries if isinstance(entry, str)}

    @classmethod
    def from_files(
        cls,
        paths: Sequence[Path],
        home_networks: Sequence[Network] = (),
        fallback: IndicatorSet | None = None,
    ) -> Self:
        """Read `paths`. An unusable file raises an error, or else keeps its `fallback` entries."""
        feeds = {}
        for path in paths:
            try:
                feeds[path] = _read_indicators(path, home_networks)
            except FedidsError as error:
                if fallback is None:
                    raise
                log.error("Not using the new known-bad list: %s", error)
                if path in fallback.feeds:
                    feeds[path] = fallback.feeds[path]
        return cls(feeds)

    def get_indicator(self, entry: str) -> Indicator | None:
        """Return the indicator of `entry`, a result of `match`."""
        return self._indicators.get(parse_domain(entry) or parse_network(entry))

    def format_zeek_intel(self) -> str:
        """Return the indicators as one Zeek intel file that keeps their feeds and families."""
        writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
        writer.writerow(("#fields", "indicator", "indicator_type", "meta.source", "meta.family"))
        for peer, feed, family in self._indicators.values():
            kind = "Intel::DOMAIN" if isinstance(peer, str) else "Intel::SUBNET"
            writer.writerow((peer, kind, feed, family or "-"))
        return text.getvalue()

    def __bool__(self) -> bool:
        return bool(self.entries)

    def match(self, addresses: pl.Series | None, names: pl.Series) -> pl.Series:
        """Return the entry that matches each of `names` or else each of `addresses`, or null."""
        matches = names.clear(len(names))
        if self._domains:
            lookup = {name: self._find_domain(name) for name in names.drop_nulls().unique()}
            matches = names.replace_strict(lookup, default=None, return_dtype=pl.String)
        if addresses is not None and len(self.entries) > len(self._domains):
            listed = addresses.filter(self.networks.contains(addresses)).unique()
            lookup = {address: self._find_widest_network(address) for address in listed}
            by_address = addresses.replace_strict(lookup, default=None, return_dtype=pl.String)
            matches = matches.fill_null(by_address)
        return matches

    def _find_widest_network(self, address: str) -> str:
        """Return the widest entry that contains `address`, so that a scan of it is one finding."""
        host = ipaddress.ip_network(address)
        supernets = (host.supernet(new_prefix=length) for length in range(host.prefixlen))
        return str(next((network for network in supernets if network in self._indicators), address))

    def _find_domain(self, name: str) -> str | None:
        while name and name not in self._domains:
            name = name.partition(".")[2]
        return name or None


def _read_indicators(path: Path, home_networks: Sequence[Network]) -> list[Indicator]:
    """Read `path` without the site's own networks, which lists for border firewalls include."""
    indicators = read_feed(path)
    networks = (peer for peer, *_ in indicators if not isinstance(peer, str))
    if ignored := {network for network in networks if _is_site_network(network, home_networks)}:
        examples = ", ".join(sorted(map(str, ignored))[:12])
        log.warning("Ignored the entries of %s that cover the site's network: %s.", path, examples)
    return [indicator for indicator in indicators if indicator.peer not in ignored]


def _is_site_network(network: Network, home_networks: Sequence[Network]) -> bool:
    if network.num_addresses >= _MIN_SUBNET_SIZE:
        return any(map(network.overlaps, [*NON_PUBLIC_NETWORKS, *home_networks]))
    return any(home[0] in network and home[-1] in network for home in home_networks)
