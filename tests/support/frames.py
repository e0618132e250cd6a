"""Builders of link layers, mirrors and capture files, and an in-memory run of the packet reader."""

import socket
import struct
from itertools import batched

import dpkt
import polars as pl

from fedids_flows.formats.packets import parse_capture
from fedids_flows.operations import concat_flows
from fedids_flows.read_stats import ReadStats
from support.packets import START_TIME

MAC = bytes.fromhex("020000000014")


def build_ip(source, destination, protocol, payload):
    if ":" in source:
        addresses = (socket.inet_pton(socket.AF_INET6, end) for end in (source, destination))
        return struct.pack("!IHBB16s16s", 6 << 28, len(payload), protocol, 64, *addresses) + payload
    addresses = map(socket.inet_aton, (source, destination))
    return struct.pack("!BxH4xBB2x4s4s", 69, 20 + len(payload), 64, protocol, *addresses) + payload


def build_udp(port, payload):
    return bytes(dpkt.udp.UDP(sport=40000, dport=port, ulen=8 + len(payload), data=payload))


def wrap_ethernet(payload, ether_type="0800"):
    return bytes.fromhex("020000000001") + MAC + bytes.fromhex(ether_type) + payload


def build_arp(source, target, is_request=True, mac=MAC):
    addresses = {"spa": socket.inet_aton(source), "tpa": socket.inet_aton(target)}
    message = dpkt.arp.ARP(op=1 if is_request else 2, sha=mac, **addresses)
    return b"\xff" * 6 + mac + b"\x08\x06" + bytes(message)


def wrap_mirror(packet, protocol, header, source="10.0.0.1", destination="10.9.0.2"):
    """Mirror `packet` after `header`, in GRE if `protocol` is 47, or else to that UDP port."""
    payload = bytes.fromhex(header) + wrap_ethernet(packet)
    transport = (47, payload) if protocol == 47 else (17, build_udp(protocol, payload))
    return wrap_ethernet(build_ip(source, destination, *transport))


def _prepend_header(header):
    return lambda packet: bytes.fromhex(header) + packet


# For each encapsulation: the link type, and the function that wraps an IPv4 packet.
ENCAPSULATIONS = {
    "Ethernet": (1, wrap_ethernet),
    "three VLAN tags": (1, lambda ip: wrap_ethernet(ip, "88a8 0001 9100 0002 8100 0003 0800")),
    "PPPoE": (1, lambda ip: wrap_ethernet(ip, "8864 1100 0001 0000 0021")),
    "MPLS": (1, lambda ip: wrap_ethernet(ip, "8847 00001040 00002140")),
    "SNAP": (1, lambda ip: wrap_ethernet(ip, "0040 aaaa03 000000 0800")),
    "cooked": (113, _prepend_header(f"0000 0001 0006 {MAC.hex()}0000 0800")),
    "cooked v2": (276, _prepend_header(f"0800 0000 00000002 0001 00 06 {MAC.hex()}0000")),
    "raw": (101, _prepend_header("")),
    "loopback": (0, _prepend_header("02000000")),
    "PPP": (9, _prepend_header("ff03 0021")),
    "radiotap": (127, _prepend_header(f"0000 0800 00000000 8801 {'00' * 24} aaaa03 000000 0800")),
    "VXLAN": (1, lambda ip: wrap_mirror(ip, 4789, "08000000 00000700")),
    "TZSP": (1, lambda ip: wrap_mirror(ip, 37008, "01000001 00 0a01c8 01")),
    "ERSPAN I": (1, lambda ip: wrap_mirror(ip, 47, "000088be")),
    "ERSPAN II": (1, lambda ip: wrap_mirror(ip, 47, "100088be 00000001 10000001 00000000")),
    "ERSPAN III": (
        1,
        lambda ip: wrap_mirror(ip, 47, f"100022eb 00000001 20{'00' * 10}01{'00' * 8}"),
    ),
}


def build_pcap(frames, link_type=1, snapshot_length=65535, order="<", ticks=10**6):
    """Build a pcap of `frames`, each a pair of a time and bytes, or bytes at START_TIME."""
    magic = 0xA1B2C3D4 if ticks == 10**6 else 0xA1B23C4D
    parts = [struct.pack(f"{order}IHH8xII", magic, 2, 4, snapshot_length, link_type)]
    for frame in frames:
        time, data = (START_TIME, frame) if isinstance(frame, bytes) else frame
        fraction, captured = round(time % 1 * ticks), data[:snapshot_length]
        parts += struct.pack(f"{order}4I", int(time), fraction, len(captured), len(data)), captured
    return b"".join(parts)


def build_block(block_type, body):
    size = struct.pack("<I", 12 + len(body) + -len(body) % 4)
    return struct.pack("<I", block_type) + size + body + bytes(-len(body) % 4) + size


def build_pcapng(link_types, frames, options=b""):
    """Build one section, whose `frames` are triples of interface number, ticks and bytes."""
    blocks = [build_block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))]
    blocks += [build_block(1, struct.pack("<H6x", link_type) + options) for link_type in link_types]
    for interface, ticks, data in frames:
        fields = struct.pack("<5I", interface, *divmod(ticks, 2**32), len(data), len(data))
        blocks.append(build_block(6, fields + data))
    return b"".join(blocks)


def read_capture(content, chunk_size=None):
    """Return the flows, name rows and statistics of the capture `content`."""
    stats = ReadStats(quiet=True)
    chunks = map(bytes, batched(content, chunk_size, strict=False)) if chunk_size else [content]
    flows, names = zip(*parse_capture(iter(chunks), "a.pcap", stats), strict=True)
    return concat_flows(flows), pl.concat(names), stats
