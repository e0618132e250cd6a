from fedids_flows.conversion.converter import TableConverter
from fedids_flows.formats.registry import create_parser
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows

DNS = "#separator \\x09\n#path\tdns\n#fields\tts\tid.orig_h\tid.resp_h\n1\t::1\t::2\n"


def test_zeek_log_values_are_typed_and_normalized(write_file):
    log = (
        "#separator \\x09\n#path\tconn\n"
        "#fields\tts\tid.orig_h\tid.orig_p\tproto\tservice\tduration\tconn_state\tvlan\n"
        "10.5\tFE80:0:0::1\t135\ticmp\t-\t-\tOTH\t7\n"
        "11.25\t192.0.2.1\t5000\ttcp\tssl,HTTP\t0.5\tSF\t-\n#close\tnow\n"
    )
    assert read_flows([write_file(log)]).to_dict(as_series=False) == {
        "ts": [10.5, 11.25],
        "id.orig_h": ["fe80::1", "192.0.2.1"],
        "id.orig_p": [135, 5000],
        "proto": ["icmp", "tcp"],
        "service": [None, "http,ssl"],
        "duration": [None, 0.5],
        "conn_state": ["OTH", "SF"],
        "label": [None, None],
        "family": [None, None],
    }


def test_parser_applies_changed_fields_directive():
    header = b"#separator \\x09\n#path\tconn\n#fields\tts\tconn_state\n"
    parser, stats = create_parser(header, "conn.log"), ReadStats()
    assert parser.parse(header, 1, stats).flows.columns[:4] == [
        "ts",
        "conn_state",
        "label",
        "family",
    ]
    assert parser.parse(b"1\tS0\n", 4, stats).flows[:, :4].rows() == [(1.0, "S0", None, None)]
    extra = DNS.encode() + b"#separator \\x09\n#fields\tconn_state\tproto\tts\nSF\tudp\t2\nSF\n"
    assert parser.parse(extra, 5, stats).flows[:, :5].rows() == [(2.0, "udp", "SF", None, None)]
    assert (stats.rows, stats.other_records, stats.problems[0].line) == (2, 1, 12)


def test_rows_between_comments_are_converted_once_with_line_numbers(
    zeek_log, write_file, monkeypatch
):
    calls, convert = [], TableConverter.convert
    monkeypatch.setattr(TableConverter, "convert", lambda *args: calls.append(1) or convert(*args))
    lines = zeek_log.splitlines(keepends=True)
    header, rows, stats = "".join(lines[:8]), lines[8:108], ReadStats()
    rows[50] = "invalid\n"
    read_flows([write_file(header + "# note\n".join(rows) + header.join(rows[:9]))], stats=stats)
    assert (stats.rows, stats.problems[0].line, len(calls)) == (108, 109, 1)
