import dpkt
import pytest

from support.frames import (
    ENCAPSULATIONS,
    MAC,
    build_ip,
    build_pcap,
    build_udp,
    read_capture,
    wrap_ethernet,
    wrap_mirror,
)

DEVICE, PEER = "192.168.7.20", "198.51.100.7"
PACKET = build_ip(DEVICE, PEER, 17, build_udp(5000, b"hello"))
COLUMNS = "id.orig_h", "id.resp_h", "id.resp_p", "orig_pkts", "orig_bytes", "orig_ip_bytes"


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_encapsulation_gives_only_inner_flow(name):
    link_type, wrap = ENCAPSULATIONS[name]
    flows, _, stats = read_capture(build_pcap([wrap(PACKET)] * 2, link_type))
    assert flows[COLUMNS].rows() == [(DEVICE, PEER, 5000, 2, 10, 66)]
    assert flows["orig_l2_addr"][0] == (MAC.hex(":") if link_type in (1, 113, 276) else None)
    assert not stats.undecoded_packets


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_every_prefix_of_frame_is_read_or_counted(name):
    link_type, wrap = ENCAPSULATIONS[name]
    frame = wrap(PACKET)
    flows, _, stats = read_capture(build_pcap([frame[:n] for n in range(len(frame))], link_type))
    assert flows["orig_pkts"].sum() + stats.undecoded_packets.total() == len(frame)
    assert set(flows["id.resp_h"]) <= {PEER, "10.9.0.2"}


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [("10.0.0.1", PEER, PEER), (PEER, "10.0.0.1", "10.0.0.1"), ("8.8.1.1", "8.8.2.2", "10.0.0.9")],
)
def test_mirror_is_unwrapped_only_within_site(source, destination, expected):
    inner = build_ip(DEVICE, "10.0.0.9", 17, build_udp(5000, b"hello"))
    frame = wrap_mirror(inner, 4789, "08000000 00000700", source, destination)
    assert read_capture(build_pcap([frame]))[0]["id.resp_h"].to_list() == [expected]


def test_truncated_ipv6_with_extension_headers_keeps_its_sizes():
    headers = bytes([44, 1, *[0] * 14]) + bytes([17, 0, 0, 1, 0, 0, 0, 7])  # a first fragment
    packet = build_ip("fd00::66", "2a0b:7::7", 0, headers + build_udp(5000, bytes(200)))
    flows = read_capture(build_pcap([wrap_ethernet(packet, "86dd")], snapshot_length=96))[0]
    assert flows[COLUMNS].rows() == [("fd00::66", "2a0b:7::7", 5000, 1, 200, 272)]


def test_offloaded_segment_takes_its_size_from_frame():
    packet = build_ip(DEVICE, PEER, 6, bytes(dpkt.tcp.TCP(dport=9000, data=bytes(3000))))
    frame = wrap_ethernet(packet[:2] + bytes(2) + packet[4:])
    flows = read_capture(build_pcap([frame], snapshot_length=96))[0]
    assert flows["orig_bytes", "orig_ip_bytes"].rows() == [(3000, 3040)]


def test_undecoded_packets_are_counted_by_cause():
    frames = [wrap_ethernet(PACKET, ether_type) for ether_type in ("0800", "88cc", "88cc", "1234")]
    frames += [wrap_ethernet(PACKET[:6] + b"\0\xb9" + PACKET[8:]), wrap_ethernet(PACKET[:21])]
    assert list(read_capture(build_pcap(frames))[2].warnings) == [
        "Did not decode 5 of 6 packets of a.pcap: 2 LLDP, 1 EtherType 0x1234, "
        "1 IP fragment after the first, 1 truncated or invalid header."
    ]
