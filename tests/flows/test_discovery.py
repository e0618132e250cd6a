import gzip
import json

import pytest

from fedids_base.errors import FedidsError
from fedids_flows.discovery import find_logs, find_name_logs, get_live_name_log_paths
from fedids_flows.reading import read_flows

DNS = "#separator \\x09\n#path\tdns\n#fields\tts\tid.orig_h\tid.resp_h\n1\t::1\t::2\n"


def test_zeekctl_archive_gives_each_conn_log_once(zeek_log, write_file, tmp_path):
    hour = "2024-01-01/{}.00:00:00-01:00:00.log.gz"
    archived = write_file(gzip.compress(zeek_log.encode()), hour.format("conn"))
    write_file(gzip.compress(DNS.encode()), hour.format("dns"))
    write_file(gzip.compress(zeek_log.encode()), hour.format("conn_long"))
    write_file(gzip.compress(b"Total, by source\n1,2\n"), hour.format("conn-summary"))
    write_file('{"ts":1,"uid":"C1","id.orig_h":"::1","id.resp_h":"::2"}\n', "spool/http.log")
    write_file("received termination signal\n", "spool/stderr.log")
    write_file("\n".join(zeek_log.split("\n")[:8]), "2024-01-02/conn.00:00:00-01:00:00.log")
    live = write_file(zeek_log, "spool/conn.log")
    (tmp_path / "current").symlink_to("spool")
    (tmp_path / "spool/loop").symlink_to(tmp_path)
    empty = tmp_path / "2024-01-02/conn.00:00:00-01:00:00.log"  # a sensor reports it
    assert [path.resolve() for path in find_logs([tmp_path, live])] == [archived, empty, live]
    assert read_flows([tmp_path]).height == 400


def test_missing_path_is_rejected(tmp_path):
    with pytest.raises(FedidsError, match="does not exist"):
        find_logs([tmp_path / "nothing"])


def test_directory_without_logs_is_rejected(tmp_path):
    with pytest.raises(FedidsError, match="holds no flow logs"):
        find_logs([tmp_path])


def test_truncated_conn_log_is_not_ignored(zeek_log, write_file, tmp_path):
    write_file(zeek_log, "conn.log")
    write_file(gzip.compress(zeek_log.encode())[:300], "conn.01.log.gz")
    with pytest.raises(FedidsError, match="truncated archive"):
        read_flows([tmp_path])


def test_json_quic_log_is_not_read_as_conn_log(flows, tmp_path):
    flows.write_ndjson(tmp_path / "conn.log")
    row = {"ts": 1.0, "uid": "C1", "id.orig_h": "10.0.0.1", "id.resp_h": "10.0.0.2"}
    (tmp_path / "quic.log").write_text(json.dumps(row | {"history": "ISishIH", "version": "1"}))
    assert len(read_flows([tmp_path])) == len(flows)


def test_n_baiot_directory_is_labelled_without_its_metadata_tables(write_file, tmp_path, caplog):
    for name in ("1.benign.csv", "1.mirai.ack.csv", "capture.csv"):
        write_file("MI_dir_L5_weight,H_L5_mean\n" + "1.5,60\n" * 20, name)
    write_file("Feature Name,Feature Description\nH,Stats of a host\n", "features.csv")
    write_file("DeviceID,DeviceName\n1,Doorbell\n", "device_info.csv")
    labels = read_flows([tmp_path])["label"].to_list()
    assert labels == ["benign"] * 20 + ["malicious"] * 20 + [None] * 20
    assert caplog.text.count("Ignored") == 2


@pytest.mark.parametrize(
    ("conn_log", "expected", "others"),
    [
        (
            "conn.10:12:09-11:00:00.log.gz",
            ["dns.10:12:04-11:00:00.log.gz", "http.10:47:30-11:00:00.log.gz"],
            ["conn.11:00:00-12:00:00.log.gz", "dns.11:00:00-12:00:00.log.gz"],
        ),
        ("conn.2024-03-01-10-12-09.log", ["ssl.2024-03-01-10-12-04.log"], ["dns-notes.txt"]),
        ("lan_conn.log", ["lan_dns.log"], ["dns.log", "wan_conn.log", "wan_dns.log"]),
        ("dns-tunnel.conn.log.labeled", ["dns-tunnel.dns.log"], ["dns-tunnel.weird.log"]),
        ("conn.log", ["dns.log"], ["conn.log.1", "dns.log.1", "conn.1.log", "dns.1.log"]),
    ],
)
def test_name_logs_match_nearest_conn_log(conn_log, expected, others, write_file, tmp_path):
    for name in (conn_log, *expected, *others):
        write_file("", name)
    assert [path.name for path in find_name_logs([tmp_path / conn_log])] == expected


def test_live_name_logs_have_prefix_of_conn_log(tmp_path):
    paths = get_live_name_log_paths(tmp_path / "json_streaming_conn.log")
    assert tmp_path / "json_streaming_dns.log" in paths
