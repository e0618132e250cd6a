"""Selection of the reader for a file, by its content."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from fedids_base.errors import FedidsError
from fedids_flows.decoding import is_binary
from fedids_flows.formats.argus import ArgusParser
from fedids_flows.formats.csv_table import MAX_HEADER_LINES, CsvParser, find_csv_header
from fedids_flows.formats.json_lines import JsonParser
from fedids_flows.formats.nfcapd import NFCAPD_MAGIC_NUMBERS, parse_nfcapd
from fedids_flows.formats.nfdump import NfdumpCsvParser, NfdumpJsonParser, is_nfdump_json
from fedids_flows.formats.nfstream_csv import NfstreamParser
from fedids_flows.formats.parquet import parse_parquet
from fedids_flows.formats.zeek_tsv import ZEEK_HEADER, ZeekParser
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ColumnMapping, Records

type BinaryReader = Callable[[Path, ColumnMapping, ReadStats], Iterator[Records]]

_BINARY_READERS = {b"PAR1": parse_parquet} | dict.fromkeys(NFCAPD_MAGIC_NUMBERS, parse_nfcapd)


class Parser(Protocol):
    def parse(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        """Parse `block`, which is whole lines of valid UTF-8 with LF endings and no BOM.

        Pass a log's blocks in order. Lines count from 1, including the header. To resume in the
        middle of a log, parse its header first.
        """


class UnknownFormatError(FedidsError):
    """No parser matches. In a log that is still being written, more lines may change that."""


def find_binary_reader(path: Path) -> BinaryReader | None:
    """Return the reader of `path`, if it is in a format that needs a whole file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _BINARY_READERS.get(file.read(4))


def create_parser(head: bytes, source: str, mapping: ColumnMapping = None) -> Parser:
    """Create the parser for a text log that begins with `head`, without parsing those lines."""
    head = b"\n".join(head.split(b"\n", MAX_HEADER_LINES)[:MAX_HEADER_LINES])
    if ZEEK_HEADER.search(head):
        return ZeekParser(source, mapping)
    if is_nfdump_json(head):
        return NfdumpJsonParser(source)
    if json_parser := JsonParser.detect(head, source, mapping):
        return json_parser
    if is_binary(head):
        cause = f"{source} is not UTF-8 text, gzip, Parquet or a packet capture"
        raise FedidsError(cause, "decompress it, or save it as CSV in UTF-8.")
    if not (header := find_csv_header(head, mapping)):
        raise UnknownFormatError(
            f"{source} has no header that names its columns; give a Zeek log with its #fields "
            "line, JSON lines, or CSV with a header."
        )
    for parser_class in (NfdumpCsvParser, NfstreamParser, ArgusParser):
        if any(header.has_signature(signature, mapping) for signature in parser_class.SIGNATURES):
            return parser_class(header, source)
    return CsvParser(header, source, mapping)
