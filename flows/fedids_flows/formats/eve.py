"""Suricata's EVE events: `flow` for the flow table, and `dns`, `tls` and others for names.

Its byte counts are dropped, because they include link-layer headers of unknown size.
"""

from collections.abc import Sequence

import polars as pl
from polars import col

from fedids_flows.conversion.converter import LINE, add_line_numbers, convert_zeek_columns
from fedids_flows.conversion.values import convert_column
from fedids_flows.formats.zeek_names import convert_mixed_name_rows
from fedids_flows.formats.zeek_terms import (
    derive_conn_state,
    map_service,
    normalize_protocols,
    parse_integer,
    parse_times,
    with_icmp_ports,
)
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import NO_NAMES, Records

_NAME_LOG_BY_EVENT = {"dns": "dns", "tls": "ssl", "quic": "ssl", "http": "http", "dhcp": "dhcp"}
USED_EVENTS = ("flow", *_NAME_LOG_BY_EVENT)

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.f%z"
_ZEEK_NAMES = {
    "flow_id": "uid",
    "proto": "proto",
    "src_ip": "id.orig_h",
    "src_port": "id.orig_p",
    "dest_ip": "id.resp_h",
    "dest_port": "id.resp_p",
}


def _create_struct(text_fields: str, **other_fields: pl.DataType) -> pl.Struct:
    return pl.Struct(dict.fromkeys(text_fields.split(), pl.String()) | other_fields)


# Numbers are decoded as text too, so that an invalid one skips only its row, with a reason.
EVENT_TYPE = _create_struct(
    " ".join(_ZEEK_NAMES) + " timestamp event_type app_proto icmp_type icmp_code label family",
    flow=_create_struct("start end pkts_toserver pkts_toclient"),
    tcp=_create_struct("tcp_flags_ts tcp_flags_tc"),
    ether=_create_struct("", src_macs=pl.List(pl.String)),
    dns=_create_struct(
        "type rrname rcode rdata",
        queries=pl.List(_create_struct("rrname")),
        answers=pl.List(_create_struct("rdata")),
        grouped=_create_struct("", A=pl.List(pl.String), AAAA=pl.List(pl.String)),
    ),
    tls=_create_struct("sni"),
    quic=_create_struct("sni"),
    http=_create_struct("hostname"),
    dhcp=_create_struct("dhcp_type client_mac assigned_ip client_ip hostname"),
)


def convert_eve_events(
    events: pl.DataFrame, lines: Sequence[int], source: str, stats: ReadStats
) -> Records:
    """Convert `events`, which have the fields of EVENT_TYPE, to flows and name rows."""
    events = add_line_numbers(events, lines).rename(_ZEEK_NAMES)
    events = events.with_columns(col("event_type").str.strip_chars().str.to_lowercase())
    flows = events.filter(event_type="flow")
    stats.other_records += events.height - flows.height
    others = events.filter(col("event_type").is_in(_NAME_LOG_BY_EVENT))
    names = _convert_names(others, source, stats) if others.height else NO_NAMES
    return Records(_convert_flows(flows, source, stats), names)


def _convert_flows(events: pl.DataFrame, source: str, stats: ReadStats) -> pl.DataFrame:
    is_complete = pl.all_horizontal(col("flow", "id.orig_h", "id.resp_h").is_not_null())
    reason = "the flow event lacks its addresses or its `flow` object"
    stats.record_skipped_rows(source, [(n, reason) for n in events.filter(~is_complete)[LINE]])
    rows = normalize_protocols(events.filter(is_complete).unnest("flow", "tcp", "ether"))
    start, end = (parse_times(rows[name], _TIME_FORMAT) for name in ("start", "end"))
    rows = rows.with_columns(
        ts=start,
        duration=(convert_column("ts", end)[0] - convert_column("ts", start)[0]).clip(0),
        service=map_service(col("app_proto")),
        orig_pkts="pkts_toserver",
        resp_pkts="pkts_toclient",
        orig_flags=col("tcp_flags_ts").str.to_integer(base=16, strict=False),
        resp_flags=col("tcp_flags_tc").str.to_integer(base=16, strict=False),
        orig_l2_addr=pl.when(col("src_macs").list.len() == 1).then(col("src_macs").list.first()),
    ).with_columns(derive_conn_state(parse_integer("resp_pkts") > 0))
    rows = with_icmp_ports(rows, parse_integer("icmp_type"), parse_integer("icmp_code"))
    return convert_zeek_columns(rows, source, stats)


def _convert_names(events: pl.DataFrame, source: str, stats: ReadStats) -> pl.DataFrame:
    dns, dhcp = col("dns").struct, col("dhcp").struct
    grouped = (dns["grouped"].struct[kind].list.join(",") for kind in ("A", "AAAA"))
    # Some versions log a response from server to client, and others in the flow's direction.
    is_reversed = dns["type"].is_in(["answer", "response"]) & (parse_integer("id.orig_p") == 53)
    pairs = {"id.orig_h": "id.resp_h", "id.orig_p": "id.resp_p"}
    cells = events.filter(dhcp["dhcp_type"].is_in(["ack", "request"]).fill_null(True)).select(
        *(
            pl.when(is_reversed).then(other).otherwise(one).alias(one)
            for pair in pairs.items()
            for one, other in (pair, pair[::-1])
        ),
        *("uid", "proto", LINE),
        ts="timestamp",
        log=col("event_type").replace(_NAME_LOG_BY_EVENT),
        query=pl.coalesce(dns["rrname"], dns["queries"].list.first().struct["rrname"]),
        answers=pl.coalesce(
            dns["answers"].list.eval(pl.element().struct["rdata"]).list.join(","),
            dns["rdata"],
            pl.concat_str(grouped, separator=",", ignore_nulls=True),
        ),
        rcode_name=dns["rcode"],
        server_name=pl.coalesce(col("tls").struct["sni"], col("quic").struct["sni"]),
        host=col("http").struct["hostname"],
        mac=dhcp["client_mac"],
        host_name=dhcp["hostname"],
        assigned_addr=dhcp["assigned_ip"],
        client_addr=dhcp["client_ip"],
    )
    cells = cells.with_columns(parse_times(cells["ts"], _TIME_FORMAT).cast(pl.String))
    return convert_mixed_name_rows(cells, cells[LINE], source, stats)
