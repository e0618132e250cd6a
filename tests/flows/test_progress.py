import gzip
import os
import re

import pytest

from fedids import detect
from fedids_flows import progress
from fedids_flows.formats import blocks
from fedids_flows.reading import read_flows


@pytest.fixture
def logs(flows, zeek_log, write_file, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0)
    flows.write_parquet(tmp_path / "flows.parquet")
    archive = write_file(gzip.compress(flows.write_csv().encode()), "flows.csv.gz")
    return [write_file(zeek_log), archive, tmp_path / "flows.parquet"]


def capture_output(read, logs, descriptors, monkeypatch):
    monkeypatch.setattr(progress, "STDERR", descriptors[1])
    with os.fdopen(descriptors[0], "rb", 0) as output, os.fdopen(descriptors[1], "wb", 0) as writer:
        read(logs)
        writer.write(b"$")
        content = b""
        while not content.endswith(b"$"):
            content += output.read(4096)
    return content.decode().removesuffix("$")


@pytest.mark.parametrize("read", [read_flows, detect])
def test_long_read_shows_progress_and_erases_it(read, logs, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    output = capture_output(read, logs, os.openpty(), monkeypatch)
    percentages = list(map(int, re.findall(r"(\d+)%", output)))
    assert percentages == sorted(percentages)
    assert percentages[0] < 100
    assert output.endswith("100%, 600 flows\x1b[K\r\r\x1b[K\r")


@pytest.mark.parametrize(("delay", "open_output"), [(60, os.openpty), (0, os.pipe)])
def test_short_or_redirected_read_is_silent(delay, open_output, logs, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    assert not capture_output(read_flows, logs, open_output(), monkeypatch)
