"""ARP requests for unused addresses, which are all that a sweep of the local network may show."""

import polars as pl
from polars import col

from fedids_flows.meter.frames import SECOND
from fedids_flows.meter.headers import IPV4_PREFIX, format_addresses, format_macs

REPLY_TIMEOUT, MINUTE, DAY = 2 * SECOND, 60 * SECOND, 86_400 * SECOND
MAX_ROWS = 100_000  # of each table
_LINK_LOCAL_NETWORK = 0xA9FE  # 169.254.0.0/16


class ArpTracker:
    def __init__(self) -> None:
        address, number = pl.UInt128, pl.Int64
        self._requests = pl.DataFrame()  # of the last minute, reported or not
        self._senders = pl.DataFrame(schema={"destination": address, "seen_time": number})
        # The first two /16 networks that each MAC received packets for. A router has both.
        self._routes = pl.DataFrame(schema={"mac": number, "network": address, "time": number})

    def add(self, messages: pl.DataFrame, packets: pl.DataFrame) -> None:
        """Add the ARP `messages` and the IP `packets` of one batch."""
        network = col("destination") // 2**16 - IPV4_PREFIX // 2**16  # which wraps around for IPv6
        routes = packets.select(mac="next_hop_mac", network=network, time="time")
        routes = routes.filter(
            col("mac") > 0, col("network") < 2**16, col("network") != _LINK_LOCAL_NETWORK
        )
        routes = pl.concat([self._routes, routes]).unique(
            ["mac", "network"], keep="first", maintain_order=True
        )
        self._routes = routes.group_by("mac", maintain_order=True).head(2).head(MAX_ROWS)
        if messages.is_empty():
            return
        senders = messages.select(destination="source", seen_time="time")
        self._senders = pl.concat([self._senders, senders]).sort("seen_time")
        # Probes and announcements ask for the sender's own address.
        is_probe = (col("source") == IPV4_PREFIX) | (col("source") == col("destination"))
        requests = messages.filter("is_request", ~is_probe).with_columns(
            minute=col("time") // MINUTE, is_pending=True
        )
        self._requests = pl.concat([self._requests, requests], how="diagonal").unique(
            ["source", "destination", "minute"], keep="first", maintain_order=True
        )

    def pop_unanswered(self, now: int) -> pl.DataFrame:
        """Return one request a minute for each sender and unused address, if due at `now`.

        An address is unused if it has sent no ARP message in the last day, since a sensor may see
        broadcasts alone. A router's requests are omitted, since it makes them for other hosts.
        """
        due = self._requests
        if due.height:
            is_due = col("is_pending") & (col("time") + REPLY_TIMEOUT < now)
            due = due.filter(is_due).with_columns(seen_time=col("time") + REPLY_TIMEOUT)
            is_recent = col("time") + REPLY_TIMEOUT + MINUTE >= now
            requests = self._requests.with_columns(is_pending=col("is_pending") & ~is_due)
            self._requests = requests.filter(is_recent).tail(MAX_ROWS)
        if due.height:
            answers = self._senders.with_columns(is_used=True)
            due = due.sort("time").join_asof(
                answers, on="seen_time", by="destination", tolerance=DAY, check_sortedness=False
            )
            routers = self._routes.filter(~col("mac").is_first_distinct())
            due = due.join(routers["mac", "time"], "mac", "left", maintain_order="left")
            is_routed = (col("time") >= col("time_right")).fill_null(False)
            due = due.filter(col("is_used").is_null(), ~is_routed)
        senders = self._senders.unique("destination", keep="last", maintain_order=True)
        self._senders = senders.tail(MAX_ROWS)
        return due


def format_requests(requests: pl.DataFrame) -> pl.DataFrame:
    """Return a row of the name table for each of `requests`."""
    source, target = map(format_addresses, requests["source", "destination"])
    columns = {"ts": requests["time"].to_numpy() / SECOND, "id.orig_h": source, "id.resp_h": target}
    macs, arp = format_macs(requests["mac"]), pl.lit("arp")
    rows = pl.DataFrame(columns)
    return rows.with_columns(proto=arp, log=arp, name=target, unknown=False, mac=macs)
