import gc
import gzip
import json
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fedids_base.errors import FedidsError
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.discovery import find_logs
from fedids_flows.formats import blocks
from fedids_flows.labels import map_labels_to_classes
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows, stream_records
from fedids_flows.schema import get_numeric_columns
from fedids_flows.writing import write_flows

FIXTURES = [HealthCheck.function_scoped_fixture]


def replace_cell(line, position, value):
    cells = line.split("\t")
    cells[position] = value
    return "\t".join(cells)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda line: line[:40], "cells instead of 19"),
        (lambda line: line + "\tmore", "20 cells instead of 19"),
        (lambda line: replace_cell(line, 0, "yesterday"), "ts is 'yesterday'"),
        (lambda line: replace_cell(line, 1, "=cmd()"), "not an identifier"),
        (lambda line: replace_cell(line, 2, "192.168.1.256"), "not an IP address"),
        (lambda line: replace_cell(line, 3, "65536"), "not a port"),
        (lambda line: replace_cell(line, 8, "inf"), "not a number of seconds"),
        (lambda line: replace_cell(line, 9, "-5"), "not a count"),
        (lambda line: replace_cell(line, 9, "1.5"), "not a count"),
        (lambda line: replace_cell(line, 9, "9" * 30), "not a count"),
        (lambda line: replace_cell(line, 11, "\x1b[0m"), r"'\x1b[0m', which is not a Zeek state"),
        (lambda line: replace_cell(line, 18, "-   Bening   -"), "misspelled"),
    ],
)
def test_invalid_row_is_skipped_and_reported(corrupt, reason, flows, zeek_log, write_file, caplog):
    lines = zeek_log.split("\n")
    lines[18] = corrupt(lines[18])
    path, stats = write_file("\n".join(lines)), ReadStats()
    assert_frame_equal(read_flows([path], stats=stats), flows[:10].vstack(flows[11:]))
    assert (stats.rows, stats.skipped) == (199, 1)
    assert f"{path}, line 19: " in caplog.text
    assert reason in caplog.text


CONN = '{"ts":1,"uid":"C1","id.orig_h":"::1","conn_state":"S0"'
REJECTED = {
    "empty": ("", "holds no flows"),
    "blank": ("\n \n", "holds no flows"),
    "header only": ("src_ip,dst_ip\n", "holds no flows"),
    "zeek header only": ("#separator \\x09\n#fields\tts\tconn_state\n", "holds no flows"),
    "dns log": ("#path\tdns\n#fields\tts\tid.orig_h\n1\t::1\n", "holds no flow records"),
    "no header": ("1.5\tC1\t::1\t80\n" * 3, "has no header"),
    "prose": ("Dear reader, hello\nand also, goodbye\n", "neither Zeek's columns"),
    "mostly invalid": ("src_ip,dst_ip\n::1,::2\na,b\nc,d\n", "2 of 3 rows; on line 3"),
    "utf-16": ("src_ip,dst_ip\n::1,::2\n".encode("utf-16"), "not UTF-8"),
    "truncated gzip": (gzip.compress(b"src_ip,dst_ip\n::1,::2\n")[:-6], "truncated archive"),
    "truncated parquet": (b"PAR1" + bytes(50), "corrupt Parquet"),
    "json array": (f"[{CONN}}}]", "one record per line"),
    "column twice": ("src_ip,Src IP\n::1,::2\n", "two columns called"),
    "label codes": ("rate,label\n1,0\n2,1\n3,2\n", "line 4: the label '2' is a code"),
    "ambiguous date": ("time,dst_port\n01/02/2024 10:00,80\n", "ISO 8601"),
    "ambiguous comma": ('rate,label\n"1,234",0\n', "decimals or thousands"),
    "day numbers": ("time,dst_port\n45292.5,80\n", "day numbers"),
    "rounded times": ("time,dst_port\n1.54047E+12,80\n1.54048E+12,23\n", "rounded the times"),
    "long line": ("a,b\n1," + "2" * (1 << 20) + "\n", "over 1 MiB"),
    "many columns": (",".join(f"c{n}" for n in range(1001)) + "\n1,2\n", "over 1,000 columns"),
    "deep json": (CONN + ',"x":' + "[" * 10**5 + "]" * 10**5 + "}", "nested over 32"),
}


@pytest.mark.parametrize("case", REJECTED)
def test_rejection_is_one_line_with_path_and_cause(case, write_file, caplog):
    content, cause = REJECTED[case]
    with pytest.raises(FedidsError, match=cause) as error:
        read_flows([write_file(content)])
    assert "data.log" in str(error.value)
    assert "\n" not in str(error.value)
    assert not caplog.text


FRAGMENTS = st.sampled_from(
    [
        *(bytes([byte]) for byte in b'\t\n\r,;|"#-{}[]:\\ \0\xff'),
        *(b"1e999", b"9" * 25, b"null", b"\\ud800", b"   ", b"#fields\t", b"#separator ,\n", b"0"),
    ]
)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), FRAGMENTS), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def samples(flows, zeek_log, tmp_path_factory):
    parquet = tmp_path_factory.mktemp("samples") / "flows.parquet"
    write_flows(flows[:6], parquet)
    event = {"event_type": "flow", "src_ip": "::1", "dest_ip": "::2", "src_port": 1, "proto": "TCP"}
    event["flow"] = {"start": "2024-01-01T00:00:00+0100", "pkts_toserver": 1}
    return {
        "zeek": "\n".join(zeek_log.split("\n")[:14]).encode(),
        "csv": flows[:6].write_csv(quote_style="non_numeric").encode(),
        "numbers": b"Rate;Tot sum;Label\n" + b"0,5;12;DDoS\n1,25;7;Benign\n" * 3,
        "json": flows[:6].write_ndjson().encode(),
        "eve": (json.dumps(event) + "\n").encode() * 6,
        "parquet": parquet.read_bytes(),
    }


@pytest.mark.parametrize("file_format", ["zeek", "csv", "numbers", "json", "eve", "parquet"])
@settings(suppress_health_check=FIXTURES)
@given(edits=EDITS)
def test_corrupt_input_gives_valid_table_or_fedids_error(
    file_format, edits, samples, write_file, tmp_path
):
    content = samples[file_format]
    for fraction, length, fragment in edits:
        index = int(fraction * len(content))
        content = (
            content[:index]
            + fragment
            + content[index + (len(fragment) if file_format == "parquet" else length) :]
        )
    stats, table = ReadStats(quiet=True), None
    with suppress(FedidsError):
        table = read_flows([write_file(content)], stats=stats)
    if table is not None:
        assert table.height == stats.rows >= stats.skipped
        write_flows(table, tmp_path / "again.csv")
        assert_frame_equal(read_flows([tmp_path / "again.csv"]), table, check_exact=True)


def test_stream_releases_yielded_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8192)
    write_flows(generate_flows(1500, 0), log := tmp_path / "flows.csv")
    gc.collect()
    alive = [
        sum(type(item) is pl.DataFrame for item in gc.get_objects())
        for _ in stream_records(log, {}, ReadStats())
    ]
    assert len(alive) > 10
    assert max(alive) - alive[1] < 5


# Rows and malicious rows, counted with grep and awk.
COUNTS = {
    "iot23/captures": (43_376, 29_492),
    "iot23/iot23-10k.csv": (10_000, 6_000),
    "iot23/other-forms/combined-sample.csv": (3_000, 2_426),
    "ciciot2023": (23_302, 21_152),
    "suricata": (512, 0),
    "zeek": (484, 0),
}


@pytest.mark.parametrize("name", COUNTS)
def test_real_data_is_read_completely(name, real_data):
    stats = ReadStats()
    flows = read_flows([real_data / name], stats=stats)
    attacks = map_labels_to_classes(flows, "four-class").drop_nulls() != "benign"
    assert (flows.height, attacks.sum(), stats.skipped) == (*COUNTS[name], 0)


def test_real_capture_gives_same_table_in_every_format(real_data):
    forms = find_logs([real_data / "iot23/other-forms"])
    for number, copies in (("20-1", 1), ("42-1", 2), ("44-1", 1)):
        capture = read_flows([real_data / f"iot23/captures/CTU-IoT-Malware-Capture-{number}"])
        others = [read_flows([path]) for path in forms if number in path.name]
        assert len(others) == copies
        for other in others:
            assert_frame_equal(other, capture, check_exact=True)


def test_ciciot_has_39_features(real_data):
    assert len(get_numeric_columns(read_flows([real_data / "ciciot2023/sample_10class.csv"]))) == 39
