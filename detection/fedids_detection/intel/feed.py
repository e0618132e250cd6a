"""The intel that this site has received from its federation, and how flows match it.

Each `rows` frame has the columns `address` (null for a look-up), `name`, `peer`, `port` and
`tracked` (false for DNS, NTP and local traffic).
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import polars as pl
from polars import col

from fedids_common.intel import MIN_CORROBORATING_SITES, MIN_PREVALENT_SITES, PrevalenceFilter
from fedids_detection.intel.export import LONG_TERM_DAYS, format_sighting
from fedids_detection.records import Flow
from fedids_detection.store import SensorStore

MIN_WIDE_USE_DEVICES = 3


@dataclass(frozen=True)
class IntelFeed:
    controllers: dict[str, int] = field(default_factory=dict)  # Confirming sites, by host.
    common: PrevalenceFilter = field(default_factory=PrevalenceFilter)

    @classmethod
    def load(cls, store: SensorStore) -> Self:
        """Read the intel in `store` that has not expired."""
        now = (time.time(),)
        controllers = store.query_dict("SELECT peer, sites FROM controllers WHERE until > ?", now)
        sightings = store.query("SELECT day, bits FROM sightings WHERE until > ?", now)
        common = PrevalenceFilter(*sightings[0]) if sightings else PrevalenceFilter()
        return cls(controllers, common)

    def find_controller(self, name: str | None, address: str | None) -> str | None:
        return next((host for host in (name, address) if host in self.controllers), None)

    def is_common(self, peer: str | None, port: str) -> bool:
        return peer is not None and format_sighting(peer, port) in self.common

    def describe_peers(self, flows: Iterable[Flow]) -> str | None:
        """Return a sentence on what other sites know about the peers of `flows`, if anything."""
        calls = dict.fromkeys((f["name"], f["id.resp_h"], f["peer"], f["port"]) for f in flows)
        for name, address, peer, port in calls:
            if host := self.find_controller(name, address):
                site_count = self.controllers[host]
                subject = "One site has" if site_count == 1 else f"{site_count} sites have"
                is_disputed = site_count < MIN_CORROBORATING_SITES and self.is_common(peer, port)
                caveat = ", though others have long used it" if is_disputed else ""
                return f"{subject} confirmed {host} as a controller{caveat}."
        for _, _, peer, port in calls:
            if self.is_common(peer, port):
                return f"At least {MIN_PREVALENT_SITES} sites have used {peer} for a week or more."
        return None

    def match_controllers(self, rows: pl.DataFrame, conversations: pl.DataFrame) -> pl.Series:
        """Return the confirmed controller of each row, or null."""
        matches = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
        hosts = pl.Series(list(self.controllers), dtype=pl.String).implode()
        host = pl.coalesce(
            pl.when(col(name).is_in(hosts)).then(name) for name in ("name", "address")
        )
        calls = rows.select(host.alias("host"), "peer", "port", "tracked").with_row_index()
        groups = calls.drop_nulls("host").group_by("host", "peer", "port", "tracked").agg("index")
        for name, peer, port, is_tracked, indexes in groups.iter_rows():
            # One site's word is not enough against a resolver, a time server or a popular service.
            if self.controllers[name] >= MIN_CORROBORATING_SITES or (
                is_tracked and not self._is_widely_used(peer, port, conversations)
            ):
                matches.scatter(indexes, name)
        return matches

    def match_common(self, rows: pl.DataFrame) -> pl.Series:
        """Return whether each row's peer is common. A confirmed controller never is."""
        keys = ["peer", "port", "name", "address"]
        matches = pl.repeat(False, len(rows), eager=True)
        calls = rows.select(*keys, "tracked").with_row_index().filter("tracked")
        groups = calls.group_by(keys).agg("index")
        is_common = [
            self.is_common(peer, port) and not self.find_controller(name, address)
            for peer, port, name, address in groups.drop("index").iter_rows()
        ]
        if any(is_common):
            matches.scatter(groups["index"].filter(is_common).explode(), True)
        return matches

    def _is_widely_used(self, peer: str, port: str, conversations: pl.DataFrame) -> bool:
        users = conversations.filter(
            col("suspect_since").is_null(),
            col("days").bitwise_count_ones() >= LONG_TERM_DAYS,
            peer=peer,
            port=port,
        )
        return len(users) >= MIN_WIDE_USE_DEVICES or self.is_common(peer, port)


def save_controllers(store: SensorStore, entries: Iterable[tuple[str, int, float]]) -> None:
    """Replace the received controllers. An entry is a host, a site count and an expiry time."""
    with store.transaction() as db:
        db.execute("DELETE FROM controllers")
        db.executemany("REPLACE INTO controllers VALUES (?, ?, ?)", entries)


def save_sightings(store: SensorStore, common: PrevalenceFilter, until: float) -> None:
    with store.transaction() as db:
        db.execute("DELETE FROM sightings")
        db.execute("INSERT INTO sightings VALUES (?, ?, ?)", (common.day, common.bits, until))
