import random

import dpkt
import pytest

from fedids_flows.formats.packets import PacketParser
from fedids_flows.meter import connections
from fedids_flows.meter.connections import ACK, FIN, RST, SYN
from fedids_flows.meter.frames import SECOND
from fedids_flows.meter.pcap import read_frames
from fedids_flows.read_stats import ReadStats
from support.frames import build_ip, build_pcap, read_capture


def build_segment(time, flags, port=40000, is_reply=False):
    ends = [("192.168.7.20", port), ("198.51.100.7", 443)][:: -1 if is_reply else 1]
    segment = dpkt.tcp.TCP(sport=ends[0][1], dport=ends[1][1], flags=flags)
    return time, build_ip(ends[0][0], ends[1][0], 6, bytes(segment))


def parse_segments(parser, segments):
    (frames,) = read_frames(iter([build_pcap(segments, 101)]), "a.pcap")
    return parser.parse(frames, segments[-1][0] * SECOND).flows


@pytest.mark.parametrize(("live", "durations"), [(True, [60, 360, 660, 690]), (False, [690])])
def test_open_connection_has_snapshots_only_in_live_mode(live, durations):
    parser = PacketParser("a.pcap", ReadStats(), is_live=live)
    tables = [parse_segments(parser, [build_segment(time, ACK)]) for time in range(1000, 1700, 30)]
    rows = [
        row for flows in (*tables, parser.finish().flows) for row in flows["ts", "duration"].rows()
    ]
    assert rows == [(1000, duration) for duration in durations]


def test_flood_is_fully_reported_with_bounded_table(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 100)
    parser = PacketParser("a.pcap", ReadStats(), is_live=False)
    assert len(parse_segments(parser, [build_segment(1, SYN, n) for n in range(2000, 3000)])) == 900
    assert len(parser.parse(None, 10 * SECOND).flows) == 100


def split_sequentially(segments):
    """Return each connection's start, port and packet count, by the rules applied in sequence."""
    latest, result = {}, []
    for time, flags, port, is_reply in segments:
        row, last_time, seen = latest.get(port, (None, 0, [0, 0]))
        union = seen[0] | seen[1]
        is_lingering = union == SYN or union & RST or seen[0] & seen[1] & FIN
        is_reused = flags == SYN and union & (FIN | RST)
        if not row or is_reused or time - last_time > (5 if is_lingering else 300):
            row, seen = [time, port, 0], [0, 0]
            result.append(row)
        row[2] += 1
        seen[is_reply] |= flags
        latest[port] = row, time, seen
    return sorted(map(tuple, result))


@pytest.mark.parametrize("chunk_size", [None, 5000])
def test_random_segments_are_split_as_in_sequence(chunk_size):
    rng, time, segments = random.Random(1), 1000, []
    for _ in range(2000):
        time += rng.choice([1, 1, 1, 1, 2, 4, 20, 100])
        flags = rng.choice([SYN, SYN, SYN | ACK, ACK, ACK, FIN | ACK, FIN | ACK, RST])
        segments.append((time, flags, rng.randrange(40000, 40003), rng.random() < 0.5))
    flows = read_capture(build_pcap([build_segment(*s) for s in segments], 101), chunk_size)[0]
    ports = flows["id.orig_p"] + flows["id.resp_p"] - 443
    rows = zip(flows["ts"], ports, flows["orig_pkts"] + flows["resp_pkts"], strict=True)
    assert sorted(rows) == split_sequentially(segments)
