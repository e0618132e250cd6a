"""Frames from a capture or an interface, as records, by way of `fedids_flows.meter`."""

import importlib.util
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl
from polars import col

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import add_line_numbers, convert_zeek_columns
from fedids_flows.formats.zeek_names import convert_mixed_name_rows
from fedids_flows.formats.zeek_terms import derive_conn_state, map_service, normalize_protocols
from fedids_flows.meter.arp import ArpTracker, format_requests
from fedids_flows.meter.connections import ConnectionTable, format_connections, format_endpoints
from fedids_flows.meter.frames import SECOND, Buffer, Frames
from fedids_flows.meter.headers import decode_frames
from fedids_flows.meter.names import parse_dhcp, parse_dns, uses_udp_port
from fedids_flows.meter.pcap import read_frames
from fedids_flows.meter.services import NAME_LOGS
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import Records

_END_OF_TIME = 2**62
_NAME_CELLS = pl.DataFrame(schema=dict.fromkeys(("rcode", "mac", "host_name"), pl.String))


class PacketParser:
    def __init__(self, source: str, stats: ReadStats, is_live: bool) -> None:
        """If `is_live`, a connection is also reported while it stays open."""
        if not importlib.util.find_spec("nfstream"):
            raise FedidsError(f"Reading {source} needs nfstream; run `pip install 'fedids[pcap]'`.")
        self._source, self._stats, self._is_live = source, stats, is_live
        self._frame_count, self._undecoded = 0, Counter[str]()
        self._connections, self._arp = ConnectionTable(), ArpTracker()

    def parse(self, frames: Frames | None, now: int) -> Records:
        """Return the names in `frames`, and the connections that are due at `now` microseconds."""
        flows, names = Records.create_empty()
        packets = self._decode_frames(frames) if frames and len(frames.times) else pl.DataFrame()
        if frames and packets.height and (tables := self._add_packets(frames.buffer, packets)):
            cells = pl.concat([_NAME_CELLS, *tables], how="diagonal_relaxed").cast(pl.String)
            lines = pl.repeat(self._frame_count, len(cells), eager=True)
            names = convert_mixed_name_rows(cells, lines, self._source, self._stats)
        if (requests := self._arp.pop_unanswered(now)).height:
            names = pl.concat([names, format_requests(requests)], how="diagonal")
            names = names.sort("ts", maintain_order=True)
        if (rows := self._connections.pop_ended(now, with_snapshots=self._is_live)).height:
            rows = add_line_numbers(format_connections(rows), [self._frame_count] * len(rows))
            rows = normalize_protocols(rows).with_columns(
                derive_conn_state(col("resp_pkts") > 0), service=map_service(col("service"))
            )
            flows = convert_zeek_columns(rows, self._source, self._stats)
        return Records(flows, names)

    def finish(self) -> Records:
        """Return the connections that are still open, and report the undecoded packets."""
        if undecoded := self._undecoded:
            causes = ", ".join(f"{count:,} {cause}" for cause, count in undecoded.most_common())
            share = f"{undecoded.total():,} of {self._frame_count:,} packets"
            self._stats.warn_once(f"Did not decode {share} of {self._source}: {causes}.")
        return self.parse(None, _END_OF_TIME)

    def _decode_frames(self, frames: Frames) -> pl.DataFrame:
        """Return the IP packets in `frames`, and track the ARP messages."""
        previous = self._undecoded.copy()
        packets, arp_messages = decode_frames(frames, self._undecoded)
        self._frame_count += len(frames.times)
        self._stats.undecoded_packets += self._undecoded - previous
        self._stats.other_records += len(arp_messages)
        self._arp.add(arp_messages, packets)
        return packets

    def _add_packets(self, buffer: Buffer, packets: pl.DataFrame) -> list[pl.DataFrame]:
        """Add `packets` to their connections, and return tables with the fields of name logs."""
        names, is_dns = [], pl.lit(False)
        if (dns := packets.filter(uses_udp_port(53))).height:
            names.append(parse_dns(buffer, dns))
            is_dns = col("frame").is_in(names[0]["frame"].implode())
        if (dhcp := packets.filter(uses_udp_port(67))).height:
            names.append(parse_dhcp(buffer, dhcp))
        packets = packets.with_columns(service=pl.when(is_dns).then(pl.lit("DNS")))
        if (named := self._connections.add_packets(buffer, packets)).height:
            log = col("service").replace_strict(NAME_LOGS)
            fields = named.select(log=log, server_name="name", host="name")
            names.append(format_endpoints(named, "first_time").hstack(fields))
        return names


def parse_capture(chunks: Iterator[bytes], source: str, stats: ReadStats) -> Iterator[Records]:
    parser = PacketParser(source, stats, is_live=False)
    try:
        for frames in read_frames(chunks, source):
            if len(frames.times):
                yield parser.parse(frames, int(frames.times[-1]))
    except FedidsError:  # such as a truncated capture, whose earlier packets still count
        yield parser.finish()
        raise
    yield parser.finish()


def read_first_packet_time(head: bytes) -> float:
    """Return the time of the first packet in `head`, or else -inf."""
    with suppress(FedidsError, StopIteration, IndexError):  # reading the capture reports the error
        return int(next(read_frames(iter([head]), "")).times[0]) / SECOND
    return -math.inf
