"""Finished logs: no file, row or order of rows stops a sensor or changes its findings."""

import json

import polars as pl
import pytest

from fedids import cases, detect
from fedids_base.errors import FedidsError
from fedids_detection.enrichment import reorder
from fedids_detection.ingest.resume import ReadLogIndex
from fedids_detection.sensor import SensorCounts
from fedids_detection.times import DAY
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import Records
from fedids_flows.tailing.tail import LogTailer
from fedids_flows.writing import write_labelled_log
from support.traffic import (
    ANSWERED,
    VENDOR,
    compress_bytes,
    format_zeek_log,
    get_host_address,
    make_flows,
    merge_flows,
)

SCAN = make_flows(100, 23, peer=get_host_address)


def format_log(table, directory):
    header, rows = format_zeek_log(table, directory)
    return header + b"".join(rows)


def test_bad_files_are_reported_and_others_are_read(fedids, tmp_path):
    logs = {
        "conn.0.log": b"",
        "conn.1.log.gz": compress_bytes(format_log(SCAN, tmp_path), ".gz")[:-30],
        "conn.2\x1b[2J.log": b"\x01\0\x02" * 50,
        "conn.3.csv": b"rate,size\n" + b"1,2\n" * 20_000,
        "conn.4.log.xz": compress_bytes(
            format_log(make_flows(60, 23, peer=get_host_address, device="10.0.0.9"), tmp_path),
            ".xz",
        ),
    }
    for name, content in logs.items():
        (tmp_path / name).write_bytes(content)
    process = fedids("detect", ".", ok=False)
    alerts = map(json.loads, process.stdout.splitlines())
    assert (process.returncode, {alert["src_ip"] for alert in alerts}) == (
        3,
        {"192.168.1.5", "10.0.0.9"},
    )
    assert [f"conn.{number}" in process.stderr for number in range(5)] == [True] * 4 + [False]
    assert "\x1b" not in process.stderr
    with pytest.raises(FedidsError, match="None of the 2 logs"):
        detect([tmp_path / "conn.0.log", tmp_path / "conn.3.csv"])


@pytest.mark.parametrize("label", ["malicous", "2", "Mirai (confirmed) 2"])
def test_labels_are_ignored(label, tmp_path):
    make_flows(100, 23, peer=get_host_address, label=label).write_csv(tmp_path / "flows.csv")
    assert len(detect(tmp_path)) == 1
    tailer = LogTailer(tmp_path / "flows.csv", {}, ReadStats(ignores_labels=True))
    assert len(tailer.poll().flows) == 100
    tailer.close()


@pytest.mark.parametrize("fault", [b"", b"invalid\n", b"#note\n"])
def test_small_logs_are_each_read_once(tmp_path, caplog, fault):
    header, rows = format_zeek_log(SCAN, tmp_path)
    (tmp_path / "logs").mkdir()
    for index in range(10):
        body = b"".join(rows[10 * index : 10 * index + 10]) + fault * (index == 3)
        content = header + body + b"#close\t2023-11-15-01-00-00\n"
        (tmp_path / f"logs/conn.{index}.log.gz").write_bytes(compress_bytes(content, ".gz"))
    [alert] = detect(tmp_path / "logs", state=tmp_path)
    assert alert["uid"] == SCAN["uid"][49]
    assert ("conn.3.log.gz, line 19" in caplog.text) == (fault == b"invalid\n")
    assert not detect(tmp_path / "logs", state=tmp_path)
    assert cases(tmp_path)[0]["findings"][0]["flows"] == 100


def write_late_infection(path, sort_column, descending):
    calls = make_flows(5, 4444, 300, start=4 * DAY)
    usual = make_flows(40_000, 443, 10, peer=VENDOR, like=ANSWERED)
    write_labelled_log(merge_flows(usual, calls).sort(sort_column, descending=descending), path)
    return calls


def test_newest_first_log_is_reversed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reorder, "BATCH_ROWS", 1000)
    calls = write_late_infection(tmp_path / "conn.log", "ts", descending=True)
    assert [alert["uid"] for alert in detect(tmp_path)] == [calls["uid"][2]]
    assert "out of order" not in caplog.text


def test_log_far_out_of_order_gets_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reorder, "BATCH_ROWS", 1000)
    write_late_infection(tmp_path / "conn.log", pl.col("ts") % 700, descending=False)
    detect(tmp_path)
    assert "out of order" in caplog.text


def test_name_log_with_only_header_is_no_failure(tmp_path, caplog):
    write_labelled_log(SCAN, tmp_path / "conn.log")
    (tmp_path / "dns.log").write_text("#separator \\x09\n#path\tdns\n#fields\tts\tquery\n")
    assert detect([tmp_path / "conn.log", tmp_path / "dns.log"])
    assert "dns.log" not in caplog.text
    with pytest.raises(FedidsError, match="holds no flow records"):
        detect([tmp_path / "dns.log"])


@pytest.mark.parametrize("start", [-1, -500])
def test_log_with_the_first_rows_of_a_filtered_export_is_read_whole(tmp_path, start):
    usual = make_flows(1000, 443, peer=VENDOR, like=ANSWERED, start=start)
    write_labelled_log(usual, tmp_path / "export.log")
    write_labelled_log(merge_flows(usual, SCAN), tmp_path / "conn.log")
    assert not detect(tmp_path / "export.log", state=tmp_path)
    assert len(detect(tmp_path / "conn.log", state=tmp_path)) == 1
    assert cases(tmp_path)[0]["findings"][0]["flows"] == 100


def test_logs_that_differ_only_in_their_peers_are_both_read(tmp_path):
    write_labelled_log(SCAN.with_columns(pl.first("id.resp_h")), tmp_path / "first.log")
    write_labelled_log(SCAN, tmp_path / "second.log")
    assert not detect(tmp_path / "first.log", state=tmp_path)
    assert len(detect(tmp_path / "second.log", state=tmp_path)) == 1


@pytest.mark.parametrize("block_rows", [7, 40, 100])
def test_grown_log_is_resumed_whatever_its_blocks(block_rows):
    def read_rows(flows, size, positions):
        blocks = map(Records, flows.iter_slices(size))
        return list(ReadLogIndex(positions, SensorCounts()).skip_read_rows(blocks))

    *_, (_, key, position) = read_rows(SCAN.head(40), 9, {})
    pieces = read_rows(SCAN, block_rows, {key: position})
    assert pl.concat(records.flows for records, _, _ in pieces).equals(SCAN[40:])
