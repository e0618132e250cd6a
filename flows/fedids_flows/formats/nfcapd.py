"""The files in which nfcapd collects NetFlow and IPFIX. Only nfdump can read them."""

import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_flows.decoding import count_byte
from fedids_flows.formats.nfdump import NfdumpJsonParser
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ColumnMapping, Records

ROTATED_FILENAME = re.compile(r"nfcapd\.(\d{12})(\d\d)?")  # the open file is nfcapd.current.PID
NFCAPD_MAGIC_NUMBERS = [b"\x0c\xa5%c\0" % layout for layout in range(1, 10)]  # 1.8 writes layout 3
_READ_BYTES = 8 << 20


def get_period_start(path: Path) -> float:
    """Return the time in the name of `path`, which is in the collector's zone, or else -inf."""
    with suppress(ValueError):
        if name := ROTATED_FILENAME.fullmatch(path.name):
            return datetime.strptime(name[1], "%Y%m%d%H%M").timestamp()
    return -math.inf


def find_nfdump(source: Path) -> str:
    if not (program := shutil.which("nfdump")):
        raise FedidsError(f"The NetFlow in {source} needs the program nfdump; install it.")
    return program


def parse_nfcapd(path: Path, mapping: ColumnMapping, stats: ReadStats) -> Iterator[Records]:
    parser = NfdumpJsonParser(str(path))
    yield from parse_with_nfdump(path, parser, stats)
    stats.offset = path.stat().st_size
    yield parser.flush(stats)


def parse_with_nfdump(path: Path, parser: NfdumpJsonParser, stats: ReadStats) -> Iterator[Records]:
    """Pipe `path` through nfdump to `parser`, which buffers connections for the next file."""
    command, line_number = [find_nfdump(path), "-r", str(path.absolute()), "-o", "json"], 1
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | {"TZ": "UTC"}
        ) as nfdump,
    ):
        while nfdump.stdout and (output := nfdump.stdout.read(_READ_BYTES)):
            yield parser.parse_buffered(output, line_number, stats)
            line_number += count_byte(output, "\n")
        exit_status = nfdump.wait()
        errors.seek(0)
        report = errors.read(1 << 16)  # nfdump reports a bad file here, but exits with status 0
        if layout := re.search(rb"bad version: (\d+)", report):
            cause = f"{path} has layout {int(layout[1])}, which the installed nfdump cannot read"
            raise FedidsError(cause, "install nfdump in the collector's version, or a later one.")
        if exit_status or re.search(rb"(?i)error|corrupt|short read", report):
            raise FedidsError(f"nfdump reports that {path} is corrupt or truncated; copy it again.")
