import struct

import pytest

from fedids_base.errors import FedidsError
from fedids_flows.meter import pcap
from support.frames import (
    build_block,
    build_ip,
    build_pcap,
    build_pcapng,
    build_udp,
    read_capture,
    wrap_ethernet,
)
from support.packets import START_TIME

TICKS = int(START_TIME) * 10**6


def build_packet(port):
    return build_ip("192.168.7.20", "198.51.100.7", 17, build_udp(port, b"hello"))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("ticks", [10**6, 10**9])
def test_pcap_is_read_in_each_byte_order_and_resolution(order, ticks):
    content = build_pcap([(START_TIME + 0.25, build_packet(7))], 101, order=order, ticks=ticks)
    assert read_capture(content, 7)[0]["ts", "id.resp_p"].rows() == [(START_TIME + 0.25, 7)]


def test_pcapng_interfaces_have_own_link_types_in_each_section():
    frames = [(0, TICKS, wrap_ethernet(build_packet(1))), (1, TICKS, build_packet(2))]
    first = build_pcapng([1, 101, 189], [*frames, (2, TICKS, b"usb")]) + build_block(5, bytes(12))
    options = struct.pack("<HHB3xHHq", 9, 1, 0x82, 14, 8, int(START_TIME))  # quarter seconds
    second = build_pcapng([101], [(0, 5, build_packet(3))], options)
    for chunk_size in (None, 50):
        flows, _, stats = read_capture(first + second, chunk_size)
        expected = [(1, START_TIME), (2, START_TIME), (3, START_TIME + 1.25)]
        assert flows["id.resp_p", "ts"].rows() == expected
        assert stats.undecoded_packets == {"link type 189": 1}


def test_batches_have_bounded_record_count(monkeypatch):
    monkeypatch.setattr(pcap, "MAX_BATCH_RECORDS", 4)
    batches = pcap.read_frames(iter([build_pcap([b""] * 10)]), "a.pcap")
    assert [len(frames.times) for frames in batches] == [4, 4, 2]


@pytest.mark.parametrize(
    "head",
    [
        build_pcap([]) + struct.pack("<4I", 0, 0, pcap.MAX_RECORD_BYTES, 0),
        build_pcapng([1], []) + struct.pack("<3I", 6, 0, 0),
        build_pcapng([1], [(1, TICKS, b"unknown interface")]),
        build_pcapng([1] * (pcap.MAX_INTERFACES + 1), []),
    ],
    ids=["long record", "empty block", "unknown interface", "many interfaces"],
)
def test_invalid_record_is_refused_without_reading_further(head):
    chunks = iter([head, b"unread"])
    with pytest.raises(FedidsError, match="is a corrupt or truncated capture"):
        list(pcap.read_frames(chunks, "a.pcap"))
    assert next(chunks) == b"unread"
