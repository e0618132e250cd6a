import pytest

from support.frames import build_arp, build_ip, build_pcap, build_udp, read_capture, wrap_ethernet

DEVICE, ROUTER, ROUTER_MAC = "192.168.7.20", "192.168.7.1", bytes.fromhex("020000000001")


def read_requests(frames, chunk_size):
    _, names, stats = read_capture(build_pcap(frames), chunk_size)
    assert stats.other_records == sum(frame[12:14] == b"\x08\x06" for _, frame in frames)
    return names.filter(log="arp")["ts", "id.orig_h", "id.resp_h"].rows()


@pytest.mark.parametrize("chunk_size", [None, 58])
def test_only_requests_for_unused_addresses_are_reported_once_a_minute(chunk_size):
    frames = [(0, build_arp("192.168.7.5", "192.168.7.5")), (1, build_arp("0.0.0.0", DEVICE))]
    frames += [(60, build_arp(DEVICE, f"192.168.7.{number}")) for number in (5, 6, 7)]
    frames += [(61, build_arp("192.168.7.6", DEVICE, is_request=False))]
    frames += [(time, build_arp(DEVICE, "192.168.7.7")) for time in (62, 90, 125)]
    frames += [(90_000, build_arp(DEVICE, "192.168.7.5"))]
    expected = [(60, "192.168.7.7"), (125, "192.168.7.7"), (90_000, "192.168.7.5")]
    assert read_requests(frames, chunk_size) == [(time, DEVICE, end) for time, end in expected]


@pytest.mark.parametrize("chunk_size", [None, 58])
def test_requests_of_router_are_omitted_once_it_has_forwarded(chunk_size):
    frames = [(0, build_arp(ROUTER, "192.168.7.8", mac=ROUTER_MAC))]
    for peer in (ROUTER, "198.51.100.7"):
        frames.append((10, wrap_ethernet(build_ip(DEVICE, peer, 17, build_udp(9, b"")))))
    frames.append((20, build_arp(ROUTER, "192.168.7.9", mac=ROUTER_MAC)))
    assert read_requests(frames, chunk_size) == [(0, ROUTER, "192.168.7.8")]
