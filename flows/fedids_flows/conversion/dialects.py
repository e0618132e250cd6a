"""The column names, units and irregularities of the tools that produced the public data sets."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import polars as pl

from fedids_flows.conversion.values import cast_to_text

_ETHERNET_HEADER_BYTES = 14
# The 74 files of the complete Bot-IoT data set have no header.
BOT_IOT_HEADER = (
    "pkSeqID,stime,flgs,proto,saddr,sport,daddr,dport,pkts,bytes,state,ltime,seq,dur,mean,stddev,"
    "smac,dmac,sum,min,max,soui,doui,sco,dco,spkts,dpkts,sbytes,dbytes,rate,srate,drate,attack,"
    "category,subcategory"
)
BOT_IOT_ROW = rb'"?\d+"?,"?15\d{8}(\.\d+)?"?,[^,\n]*,"?[a-z]([^,\n]*,){31}[^,\n]*(\n|$)'


class DialectColumn(NamedTuple):
    source_names: str  # separated by spaces; if there is none, the column is not read
    preprocess: Callable[[pl.Series], pl.Series] | None = None  # applied before type conversion
    postprocess: pl.Expr | None = None  # applied after it


class Dialect(NamedTuple):
    signature: str  # the required columns, in lower-case alphanumerics; a|b requires either
    columns: Mapping[str, DialectColumn]


def _mask_negative(cells: pl.Series) -> pl.Series:
    return cells.set((cells.cast(pl.Float64, strict=False) < 0).fill_null(False), None)


def _parse_day_first_times(cells: pl.Series) -> pl.Series:
    text = pl.first().str.strip_chars()
    formats = "%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p"
    time = pl.coalesce(text.str.to_datetime(f"%d/%m/%Y {clock}", strict=False) for clock in formats)
    # CICIDS2017 was captured in office hours, on a 12-hour clock with no AM or PM.
    is_afternoon = text.str.contains(r"^0?[3-7]/0?7/2017 0?[1-7]:[\d:]+$")
    seconds = time.dt.epoch("us") / 1e6 + is_afternoon * 12 * 3600
    table = cast_to_text(cells).to_frame()
    return table.select(seconds.cast(pl.String).fill_null(text)).to_series()


def _derive_ip_bytes(source_names: str, side: str) -> DialectColumn:
    ip_bytes = pl.col(f"{side}_ip_bytes") - _ETHERNET_HEADER_BYTES * pl.col(f"{side}_pkts")
    return DialectColumn(source_names, postprocess=ip_bytes.clip(0))


_CIC_SIGNATURE = "flowduration totalfwdpackets|totalfwdpacket|totfwdpkts"
_CIC_TIME = DialectColumn("timestamp", _parse_day_first_times)
_ARGUS_PORTS = {
    "id.orig_p": DialectColumn("sport", _mask_negative),
    "id.resp_p": DialectColumn("dport", _mask_negative),
}

# The first match applies. A table without addresses keeps its column names, as stored models do.
DIALECTS = {
    "nProbe, as in the NF-* sets": Dialect(
        "ipv4srcaddr ipv4dstaddr",
        {
            "ts": DialectColumn("flow_start_milliseconds"),
            "duration": DialectColumn("flow_duration_milliseconds", None, pl.col("duration") / 1e3),
            "orig_pkts": DialectColumn("in_pkts"),
            "resp_pkts": DialectColumn("out_pkts"),
            "orig_ip_bytes": DialectColumn("in_bytes"),
            "resp_ip_bytes": DialectColumn("out_bytes"),
        },
    ),
    "CICFlowMeter, as in CICIDS2017": Dialect(
        f"{_CIC_SIGNATURE} sourceip|srcip destinationip|dstip",
        {
            "ts": _CIC_TIME,
            "duration": DialectColumn("flow_duration", _mask_negative, pl.col("duration") / 1e6),
            "orig_pkts": DialectColumn("total_fwd_packets total_fwd_packet tot_fwd_pkts"),
            "resp_pkts": DialectColumn("total_backward_packets total_bwd_packets tot_bwd_pkts"),
            "orig_bytes": DialectColumn(
                "total_length_of_fwd_packets total_length_of_fwd_packet totlen_fwd_pkts"
            ),
            "resp_bytes": DialectColumn(
                "total_length_of_bwd_packets total_length_of_bwd_packet totlen_bwd_pkts"
            ),
        },
    ),
    "CICFlowMeter without addresses": Dialect(_CIC_SIGNATURE, {"ts": _CIC_TIME}),
    "Bot-IoT": Dialect(
        "pkseqid|record saddr daddr spkts dpkts",
        _ARGUS_PORTS
        | {
            "orig_ip_bytes": _derive_ip_bytes("sbytes", "orig"),
            "resp_ip_bytes": _derive_ip_bytes("dbytes", "resp"),
        },
    ),
    # As a flow log its only features would be ports, so it is read as a numeric table.
    "Bot-IoT's ten best features": Dialect(
        "pkseqid ninconnpsrcip",
        _ARGUS_PORTS | dict.fromkeys(("id.orig_h", "id.resp_h"), DialectColumn("")),
    ),
}


def detect_dialect(keys: Collection[str]) -> Mapping[str, DialectColumn]:
    """Return the columns of the first dialect whose signature matches the column `keys`."""
    for signature, columns in DIALECTS.values():
        if all(any(key in keys for key in choices.split("|")) for choices in signature.split()):
            return columns
    return {}
