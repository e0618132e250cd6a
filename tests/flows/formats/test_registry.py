import gzip
import json
import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_quoted_row(line):
    return '"' + line[0].replace("\t", '"\t"') + '"'


def to_zeek_records(flows):
    return [{k: v for k, v in row.items() if v is not None} for row in flows.to_dicts()]


ALIASES = {"ts": "Timestamp", "id.orig_h": "Src IP", "id.resp_p": "dst_port", "proto": "Protocol"}
ISO = pl.from_epoch((pl.col("ts") * 1e6).round().cast(pl.Int64), "us").dt.to_string("iso")
VARIANTS = {
    "csv": lambda f, _: f.write_csv(),
    "windows": lambda f, _: "\ufeff" + f.write_csv(line_terminator="\r\n"),
    "old mac": lambda f, _: f.write_csv(line_terminator="\r"),
    "title and blanks": lambda f, _: f"Export, site 3\n\n{f.write_csv()}\n,,,\n",
    "all quoted": lambda f, _: f.write_csv(quote_style="always"),
    "spaces": lambda f, _: f.write_csv().replace(",", ", "),
    "continental": lambda f, _: f.write_csv(separator=";", decimal_comma=True),
    "counts as floats": lambda f, _: f.cast({pl.Int64: pl.Float64}).write_csv(separator="|"),
    "aliases": lambda f, _: f.rename(ALIASES).write_csv(separator="\t"),
    "iso times": lambda f, _: f.with_columns(ISO).write_csv(),
    "reordered": lambda f, _: f.select(f.columns[::-1]).with_row_index().write_csv(),
    "two joined": lambda f, _: f[:50].write_csv() + f[50:].write_csv(),
    "line break in a note": lambda f, _: f.with_columns(note=pl.lit("a,\nb")).write_csv(),
    "zeek": lambda _, log: log,
    "zeek crlf": lambda _, log: log.replace("\n", "\r\n").rstrip(),
    "zeek quoted": lambda _, log: re.sub(r"(?m)^[^#\n].*", format_quoted_row, log),
    "zeek gzip": lambda _, log: gzip.compress(log.encode()),
    "zeek other marks": lambda _, log: log.replace("\t-", "\tNIL").replace("NIL   ", "-   "),
    "zeek json": lambda f, _: to_json_lines(to_zeek_records(f)),
    "zeek json iso": lambda f, _: to_json_lines(to_zeek_records(f.with_columns(ISO + "Z"))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_same_table(variant, flows, zeek_log, write_file):
    stats = ReadStats()
    read = read_flows([write_file(VARIANTS[variant](flows, zeek_log))], stats=stats)
    assert_frame_equal(read, flows, check_exact=True)
    assert (stats.rows, stats.skipped) == (200, 0)
