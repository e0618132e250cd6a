"""nfstream's CSV.

Its byte counts are dropped, because the file does not record which layer they count. It has TCP
flags, and therefore a `conn_state`, only if it was written with `statistical_analysis`.
"""

import polars as pl
from polars import col

from fedids_flows.conversion.converter import LINE
from fedids_flows.conversion.values import convert_column
from fedids_flows.formats import zeek_terms as terms
from fedids_flows.formats.csv_table import CsvHeader
from fedids_flows.formats.exporters import ExporterCsvReader, StitchingParser
from fedids_flows.formats.zeek_names import convert_mixed_name_rows
from fedids_flows.formats.zeek_terms import ACK, FIN, RST, SYN, parse_integer
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import NO_NAMES, Records

_REQUIRED_FIELDS = {
    "id.orig_h": "src_ip",
    "id.orig_p": "src_port",
    "id.resp_h": "dst_ip",
    "id.resp_p": "dst_port",
    "proto": "protocol",
    "ts": "bidirectional_first_seen_ms",
    "end": "bidirectional_last_seen_ms",
    "orig_pkts": "src2dst_packets",
    "resp_pkts": "dst2src_packets",
}
_MAC_FIELDS = {"orig_l2_addr": "src_mac", "resp_l2_addr": "dst_mac"}
_DPI_FIELDS = {
    "application": "application_name",
    "is_guessed": "application_is_guessed",
    "server_name": "requested_server_name",
}
_FLAGS = {"fin": FIN, "syn": SYN, "rst": RST, "ack": ACK}
_FLAG_FIELDS = {
    f"{side}_{flag}": f"{direction}_{flag}_packets"
    for side, direction in (("orig", "src2dst"), ("resp", "dst2src"))
    for flag in _FLAGS
}


class NfstreamParser(StitchingParser):
    SIGNATURES = (" ".join(_REQUIRED_FIELDS.values()),)

    def __init__(self, header: CsvHeader, source: str) -> None:
        super().__init__(source)
        fields = _REQUIRED_FIELDS | _MAC_FIELDS | _DPI_FIELDS | _FLAG_FIELDS
        self._csv = ExporterCsvReader(header, fields, source)

    def extract_records(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        rows = terms.normalize_protocols(self._csv.read_rows(block, first_line, stats))
        ports = pl.when(col("proto").is_in(["tcp", "udp"])).then(col("id.orig_p", "id.resp_p"))
        rows = rows.with_columns(ports, *map(_parse_milliseconds, rows["ts", "end"]))
        if _FLAG_FIELDS.keys() <= set(rows.columns):
            rows = rows.with_columns(orig_flags=_pack_flags("orig"), resp_flags=_pack_flags("resp"))
        names = NO_NAMES
        if _DPI_FIELDS.keys() <= set(rows.columns):
            detected = pl.when(parse_integer("is_guessed") == 0).then("application")
            rows = rows.with_columns(service=terms.map_service(detected))
            names = self._extract_names(rows)
        return Records(rows.drop(*_DPI_FIELDS, *_FLAG_FIELDS, strict=False), names)

    def _extract_names(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return name rows. nfstream has no DNS answers and no DHCP leases."""
        cells = rows.filter(col("server_name") != "").with_columns(
            **dict.fromkeys(("query", "host", "host_name"), "server_name"),
            ts=col("ts").cast(pl.String),
            log=col("service").replace("quic,ssl", "ssl"),
            client_addr=pl.when(parse_integer("id.orig_p") == 68).then("id.orig_h"),
            mac="orig_l2_addr" if "orig_l2_addr" in rows else pl.lit(None, pl.String),
        )
        # An invalid row is already reported as a flow.
        return convert_mixed_name_rows(cells, cells[LINE], self.source, ReadStats(quiet=True))


def _parse_milliseconds(cells: pl.Series) -> pl.Series:
    return terms.merge_unparsed(convert_column("milliseconds", cells)[0] / 1000, cells)


def _pack_flags(side: str) -> pl.Expr:
    bits = ((parse_integer(f"{side}_{flag}") > 0) * bit for flag, bit in _FLAGS.items())
    return pl.sum_horizontal(bits).cast(pl.Int64)
