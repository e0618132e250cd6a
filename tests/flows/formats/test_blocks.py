import os
import sys
from types import SimpleNamespace

import pytest
from polars.testing import assert_frame_equal

from fedids_flows.formats import blocks
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows, stream_flows


@pytest.mark.parametrize("size", [997, 4096])
def test_block_size_changes_neither_flows_nor_line_numbers(
    size, flows, zeek_log, write_file, monkeypatch
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    for text in (zeek_log, "Title\n" + flows.write_csv(), flows.write_ndjson()):
        stats = ReadStats()
        path = write_file((text + "rubbish\n").replace("\n", "\r\n"))
        assert_frame_equal(read_flows([path], stats=stats), flows)
        assert [problem.line for problem in stats.problems] == [text.count("\n") + 1]


@pytest.mark.timeout(20)
def test_live_pipe_yields_available_rows(flows, zeek_log, monkeypatch):
    reading, writing = os.pipe()
    log = zeek_log.encode().splitlines(keepends=True)
    with os.fdopen(reading, "rb") as stdin, os.fdopen(writing, "wb", buffering=0) as sensor:
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stdin))
        batches = stream_flows(["-"])
        sensor.write(b"".join(log[:10]) + log[10][:30])
        assert_frame_equal(next(batches).drop("flow_gap"), flows[:2])
        sensor.write(log[10][30:])
        assert_frame_equal(next(batches).drop("flow_gap"), flows[2:3])
        sensor.close()
        assert list(batches) == []


def test_short_lines_are_parsed_in_bounded_blocks(flows, zeek_log, write_file, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_LINES", 64)
    path, stats = write_file(zeek_log + "\n" * 1000 + "rubbish\n"), ReadStats()
    batches = list(stream_flows([path], stats=stats))
    assert [len(batch) for batch in batches] == [56, 64, 64, 16]
    assert [problem.line for problem in stats.problems] == [1209]
