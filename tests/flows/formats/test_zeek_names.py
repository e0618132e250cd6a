import pytest

from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_records

FIELDS = "ts id.orig_h id.resp_h id.resp_p proto trans_id query rcode answers"
ROW = "1700006400.5 192.168.1.5 192.168.1.1 53 udp 7 a.example 3 203.0.113.9,203.0.113.8"
CLEAN = f"#path dns\n#fields {FIELDS}\n{ROW}\n".replace(" ", "\t")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("#path\tdns\n", ""),
        ("\t3\t", "\t3.0\t"),
        ("a.example", " A.example "),
        (",203.0.113.8", ", 203.0.113.8 "),
    ],
)
def test_resaved_dns_log_gives_same_names(tmp_path, old, new):
    (tmp_path / "dns.log").write_text(CLEAN.replace(old, new))
    [(flows, names)] = stream_records(tmp_path / "dns.log", {}, ReadStats())
    assert flows.is_empty()
    assert names["name", "unknown", "answers"].rows() == [
        ("a.example", True, "203.0.113.9,203.0.113.8")
    ]
