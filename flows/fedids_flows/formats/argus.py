"""Argus's binetflow, as `ra -c,` prints it.

Its byte counts include link-layer headers and are dropped, except for the payload counts.
"""

import polars as pl
from polars import col

from fedids_flows.conversion.converter import convert_zeek_columns
from fedids_flows.formats.csv_table import CsvHeader
from fedids_flows.formats.exporters import ExporterCsvReader
from fedids_flows.formats.stitching import MAX_OPEN_CONNECTIONS, TCP_TIMEOUT
from fedids_flows.formats.zeek_terms import (
    derive_conn_state,
    normalize_protocols,
    parse_integer,
    parse_tcp_flags,
    parse_times,
    with_icmp_ports,
)
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import Records

_FIELDS = {
    "ts": "StartTime",
    "duration": "Dur",
    "orig_l2_addr": "SrcMac",
    "id.orig_h": "SrcAddr",
    "id.orig_p": "Sport",
    "id.resp_h": "DstAddr",
    "id.resp_p": "Dport",
    "orig_pkts": "SrcPkts",
    "resp_pkts": "DstPkts",
    "orig_bytes": "SAppBytes",
    "resp_bytes": "DAppBytes",
} | {name: name for name in ("proto", "state", "dir", "totpkts", "totbytes", "srcbytes")}
_CONNECTION_KEY = ("id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto")
_NOT_IP = ("arp", "rarp", "man", "llc", "ipx/spx", "lldp", "decnet", "loop")
# Without `-Z b` Argus prints a name for the TCP state instead of flags.
_STATE_NAMES = {"S0": ("REQ", "INT"), "S1": ("ACC", "CON", "EST"), "SF": ("FIN", "CLO")}
_ZEEK_STATES = {name: state for state, names in _STATE_NAMES.items() for name in names}


class ArgusParser:
    SIGNATURES = ("StartTime Proto SrcAddr Sport DstAddr Dport State",)

    def __init__(self, header: CsvHeader, source: str) -> None:
        self._csv = ExporterCsvReader(header, _FIELDS, source)
        self._source, self._last_records = source, pl.DataFrame()  # one per open connection

    def parse(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        cells = self._csv.read_rows(block, first_line, stats)
        # Frames that are not IP have MAC addresses in the address columns.
        has_mac = col("id.orig_h").str.contains(r"^(\w\w:){5}\w\w$")
        cells = cells.with_columns(col("proto").str.to_lowercase())
        is_not_ip = col("proto").is_in(_NOT_IP) | has_mac
        rows = cells.filter(~is_not_ip.fill_null(False))
        stats.other_records += cells.height - rows.height
        proto = col("proto").replace(["rtp", "rtcp", "udt", ""], ["udp"] * 3 + [None])
        rows = normalize_protocols(rows.with_columns(proto))
        if {"totpkts", "orig_pkts"} <= set(rows.columns) and "resp_pkts" not in rows:
            resp_pkts = parse_integer("totpkts") - parse_integer("orig_pkts")
            rows = rows.with_columns(resp_pkts=resp_pkts)
        if "label" in rows:
            rows = rows.with_columns(_parse_ctu_label(col("label")))
        rows = _add_conn_state(rows).with_columns(parse_times(rows["ts"], "%Y/%m/%d %H:%M:%S%.f"))
        # For ICMP, the source port holds the code and then the type.
        packed = col("id.orig_p").str.strip_prefix("0x").str.to_integer(base=16, strict=False)
        packed = pl.when(col("proto") == "icmp").then(packed)
        is_v6 = (col("proto") == "icmp") & col("id.orig_h").str.contains(":", literal=True)
        icmp_type = pl.when(is_v6).then(parse_integer("id.orig_p")).otherwise(packed % 256)
        icmp_code = pl.when(is_v6).then(parse_integer("id.resp_p")).otherwise(packed // 256)
        rows = with_icmp_ports(rows, icmp_type, icmp_code)
        has_ports = col("proto").is_in(["tcp", "udp", "icmp"])
        rows = rows.with_columns(pl.when(has_ports).then(col("id.orig_p", "id.resp_p")))
        return Records(self._mark_continuations(convert_zeek_columns(rows, self._source, stats)))

    def _mark_continuations(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Set OTH on a long connection's later records, since only the first has its handshake."""
        state, first_index = col("conn_state"), self._last_records.height
        new_rows = flows.select("ts", state, key=pl.struct(_CONNECTION_KEY).hash())
        rows = pl.concat([self._last_records, new_rows], how="diagonal").with_row_index()
        rows = rows.filter(col("key").is_in(col("key").filter(state == "S1").implode()))
        follows_open = (state.shift() == "S1") & (col("ts").diff() <= TCP_TIMEOUT)
        continues = follows_open.over("key") & ~state.is_in(["S0", "REJ"])
        later_indices = rows.filter(continues)["index"] - first_index
        rows = rows.drop("index").unique("key", keep="last", maintain_order=True)
        self._last_records = rows.filter(state == "S1").tail(MAX_OPEN_CONNECTIONS)
        return flows.with_columns(flows["conn_state"].clone().scatter(later_indices, "OTH"))


def _parse_ctu_label(text: pl.Expr) -> pl.Expr:
    """Parse labels such as `flow=From-Botnet-V42-UDP-DNS`, which are reliable only for `From`."""
    label = text
    for prefix, name in (("", "Background"), ("From-Botnet", "Botnet"), ("From-Normal", "Normal")):
        label = pl.when(text.str.starts_with(f"flow={prefix}")).then(pl.lit(name)).otherwise(label)
    return label.alias("label")


def _add_conn_state(rows: pl.DataFrame) -> pl.DataFrame:
    state = col("state")
    if "resp_pkts" in rows:
        answered = parse_integer("resp_pkts") > 0
    elif {"totbytes", "srcbytes"} <= set(rows.columns):
        answered = parse_integer("totbytes") > parse_integer("srcbytes")
    else:
        answered = ~state.is_in(["INT", "REQ"]) & ~state.str.ends_with("_")
    states = rows.select(state.unique()).with_columns(
        orig_flags=parse_tcp_flags(state.str.extract("^(.*)_")),
        resp_flags=parse_tcp_flags(state.str.extract("_(.*)$")),
        named_state=state.replace_strict(_ZEEK_STATES, default=None, return_dtype=pl.String),
    )
    rows = rows.with_columns(answered=answered).join(states, "state", "left", maintain_order="left")
    answered, named_state = col("answered"), col("named_state")
    if "totpkts" in rows:  # two packets are too few for a handshake
        is_rejected = (state == "RST") & answered & (parse_integer("totpkts") <= 2)
        named_state = pl.when(is_rejected).then(pl.lit("REJ")).otherwise(named_state)
    if "dir" in rows:
        is_originator_unknown = col("dir").str.contains("?", literal=True)
        named_state = pl.when(is_originator_unknown).then(pl.lit("OTH")).otherwise(named_state)
    fallback = pl.when(col("proto") == "tcp").then(named_state)
    return rows.with_columns(derive_conn_state(answered).fill_null(fallback))
