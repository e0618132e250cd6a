"""Feeds in their publishers' layouts, with made-up entries."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedids_base.errors import FedidsError
from fedids_flows.feeds.reader import read_feed
from fedids_flows.indicators import IndicatorSet

HOST = "203.0.113.66/32"
ZEEK = """#fields\tindicator\tindicator_type\tmeta.source
203.0.113.66\tIntel::ADDR\tcert
evil.example/a.bin\tIntel::URL\tcert
loader.exe\tIntel::FILE_NAME\tcert
"""
DROP = """{"cidr":"203.0.113.0/24","sblid":"SBL1","rir":"arin"}
{"cidr":"198.51.100
{"type":"metadata","timestamp":1709251200,"records":2}
"""
URLHAUS = """# Terms: https://urlhaus.example/api/ #
# id,dateadded,url,url_status,last_online,threat,tags,urlhaus_link,reporter
"1","2024-03-01 00:00:00","https://raw.githubusercontent.com/a/b","online","","x","exe","",""
"2","2024-03-01 00:00:00
"3","2024-03-01 00:00:00","http://203.0.113.66:80/i","online","","x","32-bit,elf,Mozi","",""
"""
THREATFOX = """# "first_seen_utc","ioc_id","ioc_value","ioc_type","fk_malware","malware_printable"
"2024-03-01 00:00:00", "1", "203.0.113.66:8080", "ip:port", "elf.mirai", "Mirai"
"2024-03-01 00:00:00", "2", "5d41402abc4b2a76b9719d911017c592", "md5_hash", "elf.mirai", "Mirai"
# Number of entries: 2
"""
FEODO = """"first_seen_utc","dst_ip","dst_port","c2_status","last_online","malware"
"2024-03-01 00:00:00","203.0.113.66","443","online","2024-03-02","QakBot"
"""
MISP_EVENT = {
    "Tag": [{"name": "tlp:clear"}, {"name": 'misp-galaxy:botnet="Mirai"'}],
    "Attribute": [
        {"type": "ip-dst|port", "value": "203.0.113.66|23", "to_ids": True},
        {"type": "domain", "value": "context.example", "to_ids": False},
        {"type": "filename", "value": "loader.exe", "to_ids": True},
    ],
    "Object": [{"Attribute": [{"type": "hostname", "value": "Evil.example", "to_ids": True}]}],
}
MISP_ENTRIES = {("evil.example", "Mirai"), (HOST, "Mirai")}


def make_stix(pattern, **fields):
    indicator = {"type": "indicator", "id": "indicator--1", "pattern": pattern} | fields
    link = {"relationship_type": "indicates", "source_ref": "indicator--1", "target_ref": "m"}
    other = {"type": "indicator", "pattern": "[domain-name:value = 'other.example']"}
    malware = {"type": "malware", "id": "m", "name": "Mirai"}
    return json.dumps({"type": "bundle", "objects": [indicator, link, malware, other]})


@pytest.fixture
def read_entries(tmp_path):
    def read_text(text):
        (tmp_path / "feed").write_text(text)
        return {(str(peer), family) for peer, _, family in read_feed(tmp_path / "feed")}

    return read_text


@pytest.mark.parametrize(
    ("text", "expected", "skipped_count"),
    [
        (ZEEK, {(HOST, None), ("evil.example", None)}, 1),
        (DROP, {("203.0.113.0/24", None)}, 1),
        ("\n".join(DROP.split("\n")[1::-1]) + "\n", {("203.0.113.0/24", None)}, 1),
        (URLHAUS, {(HOST, "Mozi")}, 2),
        (THREATFOX, {(HOST, "Mirai")}, 1),
        (FEODO, {(HOST, "QakBot")}, 0),
        (FEODO.upper().replace(",", ";").replace("\n", "\r\n"), {(HOST, "QAKBOT")}, 0),
        (FEODO.splitlines()[0], set(), 0),
        ("# Firstseen,DstIP,DstPort\n2024-03-01 00:00:00,203.0.113.66,443", {(HOST, None)}, 0),
        (json.dumps({"Event": MISP_EVENT}, indent=1), MISP_ENTRIES, 2),
        (f"// exported\n{json.dumps(MISP_EVENT)}", MISP_ENTRIES, 2),
        (json.dumps({"response": [{"Event": MISP_EVENT}]}), MISP_ENTRIES, 2),
        (json.dumps([MISP_EVENT, {"Tag": ["tlp:clear"]}, {"Tag": 1}]), MISP_ENTRIES, 4),
        ("uuid,type,value,to_ids\n1,ip-dst,203.0.113.66,1\n2,url,a.example,0", {(HOST, None)}, 1),
        ("203.0.113.256\nhxxp://203.0.113[.]66/i\nevil\nhttps://t.me/a", {(HOST, None)}, 3),
        ("; https://lists.example/drop.txt\n203.0.113.66 ; SBL1", {(HOST, None)}, 0),
    ],
)
def test_feed_gives_its_peers_and_counts_other_rows(
    read_entries, caplog, text, expected, skipped_count
):
    assert read_entries(text) == expected
    assert (f"Skipped {skipped_count} " in caplog.text) if skipped_count else not caplog.text


@pytest.mark.parametrize(
    ("pattern", "fields", "is_listed"),
    [
        ("[ipv4-addr:value = '203.0.113.66']", {"valid_until": "2999-01-01T00:00:00Z"}, True),
        ("[url:value = 'http://203.0.113.66/it\\'s']", {}, True),
        ("[network-traffic:src_ref.value = '192.0.2.1' AND "
         "network-traffic:dst_ref.value IN ('203.0.113.66')]", {}, True),
        ("[ipv4-addr:value = '203.0.113.66']", {"revoked": True}, False),
        ("[ipv4-addr:value = '203.0.113.66']", {"valid_until": "2020-01-01T00:00:00Z"}, False),
        ("[ipv4-addr:value = '203.0.113.66']", {"valid_until": "9999-12-31T23:59:59-05:00"}, True),
        ("[ipv4-addr:value = '203.0.113.66']", {"valid_until": "9999-12-31T23:59:59"}, True),
        ("[ipv4-addr:value = '203.0.113.66']", {"valid_until": "0001-01-01T00:00:00+01:00"}, False),
        ("[ipv4-addr:value NOT = '203.0.113.66']", {}, False),
        ("[file:name = 'a'] FOLLOWEDBY [ipv4-addr:value = '203.0.113.66']", {}, False),
        ("alert tcp any any -> 203.0.113.66 any", {}, False),
    ],
)  # fmt: skip
def test_stix_indicator_is_listed_only_if_a_contact_matches_it(
    read_entries, pattern, fields, is_listed
):
    entries = read_entries(make_stix(pattern, **fields)) - {("other.example", None)}
    assert entries == ({(HOST, "Mirai")} if is_listed else set())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from([ZEEK, DROP, URLHAUS, THREATFOX, FEODO]), st.text())
def test_no_added_row_loses_an_entry(tmp_path_factory, feed, row):
    (path := tmp_path_factory.getbasetemp() / "feed").write_text(feed)
    expected = set(read_feed(path))
    path.write_text(feed + row)
    assert set(read_feed(path)) >= expected


@pytest.mark.parametrize("text", ["", "<html>\n<h1>Too many requests</h1>", '{"objects": [{"ty'])
def test_failed_download_is_refused_or_keeps_the_fallback(tmp_path, text):
    (path := tmp_path / "feed").write_text(FEODO)
    previous = IndicatorSet.from_files([path])
    path.write_text(text)
    assert IndicatorSet.from_files([path], fallback=previous).entries == previous.entries
    with pytest.raises(FedidsError, match="feed"):
        IndicatorSet.from_files([path])


def test_zeek_export_keeps_feeds_and_families(tmp_path):
    paths = [tmp_path / "zeek", tmp_path / '"quoted" fox', tmp_path / "export"]
    paths[0].write_text(ZEEK)
    paths[1].write_text(THREATFOX)
    paths[2].write_text(IndicatorSet.from_files(paths[:2]).format_zeek_intel())
    exported = [(str(peer), *labels) for peer, *labels in read_feed(paths[2])]
    assert exported == [(HOST, '"quoted" fox', "Mirai"), ("evil.example", "cert", None)]


@pytest.mark.parametrize(("on", "off"), [("1", "0"), ("1.0", "0.0"), ("1.00E+00", "0.00E+00")])
def test_to_ids_is_honoured_in_any_number_format(on, off, tmp_path):
    path = tmp_path / "misp.csv"
    path.write_text(f"type,value,to_ids\ndomain,a.example,{on}\ndomain,b.example,{off}\n")
    assert [indicator.peer for indicator in read_feed(path)] == ["a.example"]
