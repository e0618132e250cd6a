"""Every row of a live log is read once, whatever happens to the file."""

import gzip
import itertools
import json
import os
from dataclasses import replace

import pytest

from fedids_base.errors import FedidsError
from fedids_detection.cases.outbox import Outbox
from fedids_detection.ingest.live import LiveRunner
from fedids_detection.store import StoreWriteError
from fedids_flows.decoding import COMPRESSION_SUFFIXES
from fedids_flows.reading import read_flows
from support.traffic import compress_bytes, format_zeek_log, make_flows, make_sensor


class FollowedLog:
    """A log of 60 calls to a controller, and a runner that follows it."""

    def __init__(self, directory):
        self.directory, self.log = directory, directory / "current/conn.log"
        self.log.parent.mkdir()
        self.table = make_flows(60, 4444, 60)
        self.header, self.rows = format_zeek_log(self.table, directory)
        self.alerts, self.scores, self.clock = [], [], itertools.count(10**9)
        self.start()

    def start(self, logs=None, **options):
        sensor = make_sensor(state=self.directory, **options)
        sensor.write_scores, outbox = (
            self.scores.append,
            Outbox(sensor.store, self.alerts.append, rate_limited=True),
        )
        self.runner = LiveRunner(
            sensor, logs or [self.log], self.directory / "model.fedids", outbox
        )

    def stop(self):
        self.runner.commit()
        self.runner.close()

    def write(self, *parts, to=None):
        with (to or self.log).open("ab") as file:
            file.writelines(parts)
        os.utime(to or self.log, (now := next(self.clock), now))

    def archive(self, name):
        (self.directory / "2024-01-01").mkdir(exist_ok=True)
        self.write(gzip.compress(self.log.read_bytes()), to=self.directory / "2024-01-01" / name)
        self.log.unlink()

    def assert_read(self, count):
        while self.runner.step():
            pass
        seen = [json.loads(line)["uid"] for line in "".join(self.scores).splitlines()]
        assert seen == self.table["uid"].to_list()[:count]


@pytest.fixture
def live(tmp_path):
    live = FollowedLog(tmp_path)
    yield live
    live.runner.close()


@pytest.mark.parametrize("form", ["tsv", "json", "csv"])
def test_partial_lines_wait_across_restarts(live, form):
    text = {
        "tsv": live.header + b"".join(live.rows[:4]),
        "json": live.table.head(4).write_ndjson().encode(),
        "csv": live.table.head(4).write_csv(line_terminator="\r\n").encode(),
    }[form]
    for end in range(0, len(text), 97):
        live.write(text[end : end + 97])
        live.assert_read(max(0, 4 - text[end + 97 :].count(b"\n")))
        live.stop()
        live.start()
    live.assert_read(4)


def test_renamed_log_is_read_until_writer_switches(live):
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    old = live.log.rename(live.log.with_name("conn.log.1"))
    live.write()
    live.assert_read(10)
    live.write(*live.rows[10:20], to=old)
    live.write(live.header, *live.rows[20:30])
    live.assert_read(30)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("copied", [True, False])
def test_truncated_log_may_grow_past_old_size(live, header, copied):
    live.write(live.header, *live.rows[:5])
    live.assert_read(5)
    if copied:
        live.write(*live.rows[5:10])
        live.write(live.log.read_bytes(), to=live.log.with_name("conn.log.1"))
    os.truncate(live.log, 0)
    live.write(live.header * header, *live.rows[10 if copied else 5 : 50])
    live.assert_read(50)
    live.stop()
    live.start()
    live.write(*live.rows[50:])
    live.assert_read(60)


@pytest.mark.parametrize("restart", [True, False])
def test_missed_rotations_are_read_from_archive(live, restart):
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    live.write(*live.rows[10:15])
    live.archive("conn.10:00:00-11:00:00.log.gz")
    live.write(live.header, *live.rows[15:30])
    live.archive("conn.11:00:00-12:00:00.log.gz")
    live.write(live.header, *live.rows[:9], to=live.log.with_name("conn_long.log"))
    live.write(live.header, *live.rows[30:])
    if restart:
        live.stop()
        live.start()
    live.assert_read(60)
    [alert] = live.alerts
    assert json.loads(alert)["uid"] == live.table["uid"][19]


def test_log_replaced_by_longer_copy_is_read_once(live):
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    live.log.unlink()
    live.write(live.header, *live.rows)
    live.assert_read(60)


def test_broken_and_overlong_lines_are_counted_and_skipped(live):
    live.write(live.header, live.rows[0], b"junk\n", b"x" * (3 << 20))
    live.assert_read(1)
    live.write(b"x\n", *live.rows[1:])
    live.assert_read(60)
    assert [problem.line for problem in live.runner.sensor.counts.read.problems] == [10, 11]


def test_new_model_is_loaded_unless_damaged(live, model):
    live.write(live.header)
    for number, expected in ((1, 1), (None, 1), (7, 7)):
        if number:
            header = model.header.model_copy(update={"number": number})
            replace(model, header=header).save(live.runner.model_path)
        else:
            live.runner.model_path.write_bytes(b"half")
        live.runner.step()
        assert live.runner.sensor.scorer.model.header.number == expected


def test_damaged_watch_file_is_reported(live):
    (live.directory / "watch.json").write_text("{")
    with pytest.raises(FedidsError, match="damaged"):
        live.start()


def test_crash_neither_repeats_nor_loses_alert(live):
    live.write(live.header, *live.rows[:25])
    live.assert_read(25)
    live.runner.close()  # without a final commit
    live.start()
    live.write(*live.rows[25:])
    live.assert_read(60)
    assert len(live.alerts) == 1


def test_finding_waits_in_memory_while_store_is_full(live):
    live.write(live.header, *live.rows)
    store = live.runner.sensor.store
    store.query("PRAGMA max_page_count = 1")
    for _ in range(2):
        with pytest.raises(StoreWriteError, match="full"):
            live.runner.step()
    assert not live.alerts
    store.query("PRAGMA max_page_count = 9999")
    live.assert_read(60)
    assert len(live.alerts) == 1


def test_name_log_that_appears_later_is_followed(live):
    live.write(live.header)
    live.assert_read(0)
    lookup = {"ts": live.table["ts"][0] - 1, "id.orig_h": live.table["id.orig_h"][0], "trans_id": 1}
    lookup |= {"query": "c2.example", "answers": [live.table["id.resp_h"][0]]}
    live.write(json.dumps(lookup).encode() + b"\n", to=live.log.with_name("dns.log"))
    live.write(*live.rows)
    live.assert_read(60)
    assert [json.loads(line)["fedids"]["peer"] for line in live.alerts] == ["c2.example"]


def test_allowlist_is_reloaded_unless_broken(live, caplog):
    (allowlist := live.directory / "allow").write_text("")
    live.stop()
    live.start(allowlists=[allowlist])
    live.write(live.header)
    for text, start, end in (("any 4444\n", 0, 20), ("10.0.0.300\n", 20, 40)):
        allowlist.write_text(text)
        live.write(*live.rows[start:end])
        live.assert_read(end)
    assert not live.alerts
    assert "line 1" in caplog.text
    allowlist.write_text("any 80\n")
    live.write(*live.rows[40:])
    live.assert_read(60)
    assert len(live.alerts) == 1


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_follower_resumes_in_any_archive(live, suffix):
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    live.stop()
    archive = compress_bytes(live.header + b"".join(live.rows[:20]), suffix)
    live.write(archive, to=live.log.with_name(f"conn.log.1{suffix}"))
    live.log.unlink()
    live.write(live.header, *live.rows[20:30])
    live.start()
    live.assert_read(30)
    assert len(read_flows([live.log.parent])) == 30


@pytest.mark.parametrize(
    "content",
    [
        b"\x04\x22\x4d\x18\0\n" * 99,
        compress_bytes(bytes(range(256)), ".xz")[:50],
        b"rate,size\n1,2\n",
    ],
    ids=["unknown", "cut off", "no flows"],
)
def test_follower_reports_bad_archive_and_continues(live, content):
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    live.log.rename(live.log.with_name("conn.log.2"))
    live.write(content, to=live.log.with_name("conn.log.1"))
    live.write(live.header, *live.rows[10:30])
    live.assert_read(30)
    assert len(live.runner.sensor.counts.read.failed_files) == 1


def test_follower_survives_log_that_begins_badly(live):
    live.write(b"no header\n" * 60)
    live.assert_read(0)
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    assert live.runner.sensor.counts.read.failed_files == {str(live.log)}
    live.stop()
    live.start()
    live.write(*live.rows[10:20])
    live.assert_read(20)


@pytest.mark.parametrize("hole", [5000, 3 << 20])
def test_log_truncated_under_its_writer_begins_with_hole(live, hole):
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    os.truncate(live.log, 0)
    live.write(bytes(hole), *live.rows[10:20])
    live.assert_read(20)


def test_following_log_without_flows_warns(live, caplog):
    live.write(
        b"#separator \\x09\n#path\tdns\n#fields\tts\tid.orig_h\tquery\n1.0\t10.0.0.1\ta.example\n"
    )
    live.assert_read(0)
    live.assert_read(0)
    assert caplog.text.count("conn.log holds no flows") == 1


def test_rotations_under_systemd_are_found(live):
    live.stop()
    live.log = live.directory / "var/spool/zeek/logger-1/conn.log"
    day, queue = live.directory / "var/logs/zeek/2024-01-01", live.log.parent.with_name("log-queue")
    for directory in (live.log.parent, day, queue):
        directory.mkdir(parents=True)
    live.start()
    live.write(live.header, *live.rows[:10])
    live.assert_read(10)
    live.stop()
    live.log.unlink()
    for rows, path in (
        (live.rows[:20], day / "conn.00:00:00-01:00:00-logger-1.log.gz"),
        (live.rows[50:], day / "conn.00:00:00-01:00:00-logger-10.log.gz"),
    ):
        live.write(compress_bytes(live.header + b"".join(rows), ".gz"), to=path)
    live.write(
        live.header,
        *live.rows[20:30],
        to=queue / "conn__2024-01-01-01-00-00__2024-01-01-02-00-00__.log",
    )
    live.write(live.header, *live.rows[30:40])
    live.start()
    live.assert_read(40)


def write_dated_log(live, hour, start, end, suffix=""):
    path = live.log.with_name(f"eve-2024-03-01-{hour:02}:00.json{suffix}")
    content = live.table[start:end].write_ndjson().encode()
    live.write(compress_bytes(content, suffix) if suffix else content, to=path)
    return path


@pytest.mark.parametrize("argument", ["directory", "first file", "every file"])
def test_dated_logs_are_followed_in_order(live, argument):
    files = [write_dated_log(live, 0, 0, 5), write_dated_log(live, 1, 5, 10)]
    live.stop()
    live.start({"directory": [live.log.parent], "first file": files[:1]}.get(argument, files))
    live.assert_read(10)
    write_dated_log(live, 2, 0, 0)  # until it has a row, the previous file may grow
    live.assert_read(10)
    write_dated_log(live, 1, 10, 15)
    write_dated_log(live, 2, 15, 20)
    live.assert_read(20)
    assert live.runner.sensor.counts.read.rows == 20


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_dated_logs_resume_after_cleanup(live, suffix):
    files = [write_dated_log(live, 0, 0, 5), write_dated_log(live, 1, 5, 10)]
    live.stop()
    live.start([live.log.parent])
    live.assert_read(10)
    live.stop()
    for path in files:
        path.unlink()
    write_dated_log(live, 1, 5, 15, suffix)
    write_dated_log(live, 2, 15, 20, suffix)
    write_dated_log(live, 3, 20, 25)
    live.start([live.log.parent])
    live.assert_read(25)
    assert live.runner.sensor.counts.read.rows == 15
