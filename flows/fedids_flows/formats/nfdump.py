"""NetFlow and IPFIX as nfdump prints them, in CSV or JSON."""

import re

import polars as pl
from polars import col

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import LINE
from fedids_flows.conversion.values import convert_column
from fedids_flows.decoding import count_byte, decode_text
from fedids_flows.formats.csv_table import CsvHeader
from fedids_flows.formats.exporters import ExporterCsvReader, StitchingParser
from fedids_flows.formats.zeek_terms import (
    normalize_protocols,
    parse_integer,
    parse_tcp_flags,
    parse_times,
    with_icmp_ports,
)
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ABSENT_COLUMNS, Records

# Each field's names: in the CSV up to version 1.7.4, in later CSV, and in JSON.
_FIELDS = {
    "ts": "ts firstseen first t_first",
    "end": "te lastseen last t_last",
    "duration": "td duration",
    "proto": "pr proto",
    "id.orig_h": "sa srcaddr src4_addr src6_addr",
    "id.resp_h": "da dstaddr dst4_addr dst6_addr",
    "id.orig_p": "sp srcport src_port",
    "id.resp_p": "dp dstport dst_port",
    "flags": "flg flags tcp_flags",
    "orig_pkts": "ipkt packets in_packets",
    "orig_ip_bytes": "ibyt bytes in_bytes",
    "resp_pkts": "opkt out_packets",
    "resp_ip_bytes": "obyt out_bytes",
    "orig_l2_addr": "ismc in_src_mac",
    "icmp_type": "icmp_type",
    "icmp_code": "icmp_code",
    "sampled": "sampled",
}
_JSON_TYPE = pl.Struct(dict.fromkeys(" ".join(_FIELDS.values()).split(), pl.String))
_COUNT_COLUMNS = ("orig_ip_bytes", "orig_pkts", "resp_ip_bytes", "resp_pkts")
_OPTIONAL_FIELDS = ("end", "duration", "id.orig_p", "id.resp_p", "icmp_type", "icmp_code")
_MIN_RECORD_BYTES = 64
_SUMMARY = re.compile(rb"(?m)^(Summary\b.*|flows,bytes.*|\d+(,\d+){5}$|No matching flows.*)")
_JSON_RECORD = re.compile(rb'\{(?=[^{}]*"(t_)?first"\s*:)[^{}]*"in_packets"\s*:')


class NfdumpCsvParser(StitchingParser):
    SIGNATURES = ("ts pr sa da ipkt", "firstSeen proto srcAddr dstAddr packets")

    def __init__(self, header: CsvHeader, source: str) -> None:
        super().__init__(source)
        self._csv, self._has_summary = ExporterCsvReader(header, _FIELDS, source), False

    def extract_records(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        self._has_summary |= b"Summary" in block or b"No matching" in block
        if self._has_summary:
            block = _SUMMARY.sub(b"", block)
        return _convert_cells(self._csv.read_rows(block, first_line, stats))


class NfdumpJsonParser(StitchingParser):
    """Parses an array with one field per line, or one object per line."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._remainder = b""  # an incomplete object, which the next block continues

    def extract_records(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        first_line -= count_byte(self._remainder, "\n")
        text, end, remainder = (self._remainder + block).rpartition(b"}")
        self._remainder = remainder[-8192:]
        if count_byte(text, "}") > 1000 + len(text) / _MIN_RECORD_BYTES:
            cause = f"{self.source} has thousands of objects that are too short to be flows"
            raise FedidsError(cause, "give the file as nfdump printed it.")
        pieces = pl.Series([decode_text(text + end)]).str.split("}").explode()[:-1]
        objects = pl.DataFrame({"text": pieces}).select(
            (col("text").str.count_matches("\n", literal=True).cum_sum() + first_line).alias(LINE),
            text=col("text").str.extract(r"(\{[^{]*)$").fill_null("") + "}",
        )
        try:
            return _convert_cells(_decode_objects(objects))
        except pl.exceptions.PolarsError:
            is_valid = objects["text"].str.json_path_match("$").is_not_null()
            invalid_lines = [(line, "it is not JSON") for line in objects[LINE].filter(~is_valid)]
            stats.record_skipped_rows(self.source, invalid_lines)
            return _convert_cells(_decode_objects(objects.filter(is_valid)))

    def convert(self, rows: pl.DataFrame, stats: ReadStats) -> pl.DataFrame:
        """Drop the counts of sampled `rows`, which nfcapd has multiplied by the sampling rate."""
        is_sampled = parse_integer("sampled").eq_missing(1)
        if "sampled" in rows and rows.select(is_sampled.any()).item():
            stats.warn_once(
                "The NetFlow is sampled, so its packet and byte counts are ignored, and most "
                "infections will be missed; have the router export every packet's flow."
            )
            rows = rows.with_columns(
                pl.when(~is_sampled).then(col(_COUNT_COLUMNS)),
                pl.when(is_sampled).then(pl.lit(" ".join(_COUNT_COLUMNS))).alias(ABSENT_COLUMNS),
            )
        return super().convert(rows, stats)


def is_nfdump_json(head: bytes) -> bool:
    return b'"in_packets"' in head and bool(_JSON_RECORD.search(head[:8192]))


def _decode_objects(objects: pl.DataFrame) -> pl.DataFrame:
    cells = objects.select(LINE, col("text").str.json_decode(_JSON_TYPE).struct.unnest())
    return cells.select(LINE, **{field: pl.coalesce(_FIELDS[field].split()) for field in _FIELDS})


def _convert_cells(cells: pl.DataFrame) -> Records:
    defaults = dict.fromkeys(_OPTIONAL_FIELDS) | {"resp_pkts": "0"}
    defaults |= {"resp_ip_bytes": "0"} if "orig_ip_bytes" in cells else {}
    rows = normalize_protocols(cells).with_columns(
        pl.lit(text, pl.String).alias(name) for name, text in defaults.items() if name not in cells
    )
    start, end = (
        parse_times(rows[name].str.replace(r"\BT", " "), "%Y-%m-%d %H:%M:%S%.f")
        for name in ("ts", "end")
    )
    # The CSV's times may be whole seconds, while its duration is exact.
    computed_end = convert_column("ts", start)[0] + convert_column("duration", rows["duration"])[0]
    rows = rows.with_columns(ts=start, end=computed_end.fill_null(convert_column("ts", end)[0]))
    if "flags" in rows:
        # Some routers export no flags. A bidirectional record has the union of both sides' flags.
        flags = pl.when(parse_tcp_flags(col("flags")) > 0).then(parse_tcp_flags(col("flags")))
        is_two_way = parse_integer("resp_pkts").fill_null(0) > 0
        rows = rows.with_columns(orig_flags=flags, resp_flags=flags * is_two_way).drop("flags")
    return Records(_unpack_icmp_ports(rows).drop("duration", "icmp_type", "icmp_code"))


def _unpack_icmp_ports(rows: pl.DataFrame) -> pl.DataFrame:
    """Decode the ICMP type and code, which the destination port holds as 2048 or as 8.0."""
    port, packed = col("id.resp_p"), parse_integer("id.resp_p")
    decimal = port.cast(pl.Float64, strict=False).cast(pl.String)
    text = pl.when(port.str.contains("[eE]")).then(decimal).otherwise(port)  # 3.10 is not 3.1
    dotted = pl.when(packed < 256).then(text)
    type_text, code_text = (dotted.str.extract(r"^(\d+)\.(\d{1,3})$", group) for group in (1, 2))
    icmp_type = pl.coalesce(parse_integer("icmp_type"), type_text.cast(pl.Int64), packed // 256)
    icmp_code = pl.coalesce(parse_integer("icmp_code"), code_text.cast(pl.Int64), packed % 256)
    return with_icmp_ports(rows, pl.when(col("proto") == "icmp").then(icmp_type), icmp_code)
