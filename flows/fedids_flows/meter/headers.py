"""Decoding of frames into a table of IP packets and a table of ARP messages."""

import socket
from collections import Counter

import numpy as np
import polars as pl
from polars import col

from fedids_flows.icmp import COUNTERPART_TYPES
from fedids_flows.meter import links
from fedids_flows.meter.frames import Buffer, Frames, Integers
from fedids_flows.networks import NON_PUBLIC_PATTERN, get_subnet

TCP, UDP, _ICMP, _ICMPV6, _GRE, _FRAGMENT = 6, 17, 1, 58, 47, 44
IPV4_PREFIX = 0xFFFF << 32  # an address has 128 bits, and an IPv4 address is mapped to IPv6
_EXTENSION_HEADERS, _MAX_EXTENSION_HEADERS = (0, 43, _FRAGMENT, 60), 8

type Decoded = tuple[pl.DataFrame, pl.DataFrame]  # IP packets, and ARP messages


def decode_frames(frames: Frames, undecoded: Counter[str]) -> Decoded:
    """Decode `frames`, and count in `undecoded` by cause each that is in neither table."""
    ends = frames.offsets + frames.captured_sizes
    positions = {"time": frames.times, "offset": frames.offsets, "end": ends}
    rows = pl.DataFrame(positions | {"layer": links.LINK + frames.link_types})
    wire_ends = frames.offsets + np.maximum(frames.wire_sizes, frames.captured_sizes)
    rows = rows.with_columns(wire_end=wire_ends).with_row_index("frame")
    packets, arp = _decode_rows(frames.buffer, rows, undecoded)
    if (mirrored := _select_mirrored(frames.buffer, packets)).height:
        inner_packets, inner_arp = _decode_rows(frames.buffer, mirrored, undecoded)
        packets = packets.filter(~col("frame").is_in(mirrored["frame"].implode()))
        packets, arp = packets.merge_sorted(inner_packets, "frame"), pl.concat([arp, inner_arp])
    return packets, arp


def read_addresses(buffer: Buffer, offsets: Integers, is_ipv6: np.ndarray | bool) -> pl.Series:
    addresses = pl.Series(buffer.read(offsets, 4) | IPV4_PREFIX).cast(pl.UInt128)
    if len(rows := np.flatnonzero(is_ipv6)):
        high, low = (
            pl.Series(buffer.read(offsets[rows] + offset, 8).view(np.uint64)).cast(pl.UInt128)
            for offset in (0, 8)
        )
        addresses.scatter(rows, high * pl.Series([2**64], dtype=pl.UInt128) + low)
    return addresses


def format_addresses(addresses: pl.Series) -> pl.Series:
    distinct = addresses.unique()
    texts = [
        socket.inet_ntoa(address.to_bytes(16)[12:])
        if address >> 32 == 0xFFFF
        else socket.inet_ntop(socket.AF_INET6, address.to_bytes(16))
        for address in distinct.to_list()
    ]
    return addresses.replace_strict(distinct, texts, return_dtype=pl.String).cast(pl.String)


def format_macs(macs: pl.Series) -> pl.Series:
    texts = {mac: mac.to_bytes(6).hex(":") if mac else None for mac in macs.unique().to_list()}
    return macs.replace_strict(texts, return_dtype=pl.String).cast(pl.String)


def _decode_rows(buffer: Buffer, rows: pl.DataFrame, undecoded: Counter[str]) -> Decoded:
    layers, offsets, ends = (rows[name].to_numpy() for name in ("layer", "offset", "end"))
    layers, offsets, macs = links.strip_link_headers(buffer, layers, offsets, ends)
    rows = rows.with_columns(layer=layers, offset=offsets, mac=macs[0], next_hop_mac=macs[1])
    # Hardware addresses of 6 bytes, for IPv4.
    is_arp = (layers == links.ARP) & (ends - offsets >= 28)
    is_arp[is_arp] = buffer.read(offsets[is_arp] + 2, 4) == 0x08000604
    is_ip = (layers == links.IPV4) | (layers == links.IPV6)
    for layer, count in zip(*np.unique(layers[~is_ip & ~is_arp], return_counts=True), strict=True):
        cause = links.describe_layer(int(layer))
        # A corrupt capture could otherwise name all 65,536 EtherTypes.
        undecoded[cause if cause in undecoded or len(undecoded) < 20 else "other"] += int(count)
    offsets = offsets[is_arp]
    arp = rows["time", "mac"].filter(is_arp)
    arp = arp.with_columns(
        is_request=buffer.read(offsets + 6, 2) == 1,
        source=read_addresses(buffer, offsets + 14, False),
        destination=read_addresses(buffer, offsets + 24, False),
    )
    return _decode_ip(buffer, rows.filter(is_ip), undecoded), arp


def _decode_ip(buffer: Buffer, rows: pl.DataFrame, undecoded: Counter[str]) -> pl.DataFrame:
    """Add the IP and transport fields to `rows`. Sizes are the headers', whatever was captured."""
    read, offsets, ends = buffer.read, rows["offset"].to_numpy(), rows["end"].to_numpy()
    is_ipv6, first_bytes = rows["layer"].to_numpy() == links.IPV6, read(offsets)
    transport = offsets + np.where(is_ipv6, 40, (first_bytes & 15) * 4)
    protocols = read(offsets + np.where(is_ipv6, 6, 9))
    sizes = read(offsets + 2 + 2 * is_ipv6, 2)
    # With segmentation offload, the sender's own capture has the length 0.
    is_offloaded = (sizes == 0) & (protocols == TCP)
    sizes = np.where(is_offloaded, rows["wire_end"].to_numpy() - offsets, sizes + 40 * is_ipv6)
    is_fragment = ~is_ipv6 & (read(offsets + 6, 2) & 0x1FFF > 0)
    extended = np.flatnonzero(is_ipv6)
    for _ in range(_MAX_EXTENSION_HEADERS):
        extended = extended[np.isin(protocols[extended], _EXTENSION_HEADERS)]
        if not len(extended := extended[~is_fragment[extended]]):
            break
        headers = transport[extended]
        is_fragment[extended] = (protocols[extended] == _FRAGMENT) & (read(headers + 2, 2) > 7)
        transport[extended] += 8 + 8 * read(headers + 1) * (protocols[extended] != _FRAGMENT)
        protocols[extended] = read(headers)

    is_tcp, is_udp = protocols == TCP, protocols == UDP
    is_icmp = (protocols == _ICMP) | (protocols == _ICMPV6)
    ports = np.stack([read(transport, 2), read(transport + 2, 2)]) * (is_tcp | is_udp)
    for version, counterparts in COUNTERPART_TYPES.items():
        if len(icmp := np.flatnonzero(is_icmp & (is_ipv6 == (version == 6)))):
            types, codes = read(transport[icmp]), read(transport[icmp] + 1)
            is_type = [types == icmp_type for icmp_type in counterparts]
            ports[:, icmp] = types, np.select(is_type, list(counterparts.values()), codes)
    tcp_fields = read(transport + 12, 2) * is_tcp
    payloads = transport + (tcp_fields >> 12).clip(5) * 4 * is_tcp + 8 * (is_udp | is_icmp)
    ends = np.minimum(ends, offsets + sizes)
    is_valid = (first_bytes >> 4 == 4 + 2 * is_ipv6) & (transport >= offsets + 20)
    is_valid &= transport + np.select([is_tcp, is_udp, is_icmp], [14, 4, 2], 0) <= ends
    undecoded += {
        "IP fragment after the first": int(is_fragment.sum()),
        links.describe_layer(links.TRUNCATED): int((~is_valid & ~is_fragment).sum()),
    }
    return rows.with_columns(
        end=ends,
        source=read_addresses(buffer, offsets + np.where(is_ipv6, 8, 12), is_ipv6),
        destination=read_addresses(buffer, offsets + np.where(is_ipv6, 24, 16), is_ipv6),
        protocol=protocols,
        source_port=ports[0],
        destination_port=ports[1],
        flags=tcp_fields & 0xFF,
        payload_offset=payloads,
        ip_bytes=sizes,
        payload_bytes=(offsets + sizes - payloads).clip(0),
    ).filter(is_valid & ~is_fragment)


def _select_mirrored(buffer: Buffer, packets: pl.DataFrame) -> pl.DataFrame:
    """Return the frames that `packets` carry in VXLAN, TZSP or ERSPAN, for `_decode_rows`.

    Both ends must be private or in one /16 or /48. Otherwise an outsider could forge a device's
    traffic, and a device could hide a flood in these encapsulations.
    """
    is_udp, port, head = col("protocol") == UDP, col("destination_port"), col("head")
    rows = packets.filter((col("protocol") == _GRE) | (is_udp & port.is_in([4789, 8472, 37008])))
    if rows.is_empty():
        return rows
    layer = (
        pl.when(~is_udp)
        .then(pl.when((head & 0xFFFF).is_in([0x88BE, 0x22EB])).then(links.GRE))
        .when(port == 37008)  # version 1, a received or transmitted frame, and Ethernet
        .then(pl.when(head.is_in([0x01000001, 0x01010001])).then(links.TZSP))
        .when(head & 0x08000000 > 0)
        .then(links.VXLAN)
    )
    rows = rows.with_columns(head=buffer.read(rows["payload_offset"].to_numpy(), 4))
    rows = rows.with_columns(layer=layer.cast(pl.Int64), offset="payload_offset")
    ends = rows["source", "destination"].unique()
    sources, destinations = map(format_addresses, ends)
    is_local = sources.str.contains(NON_PUBLIC_PATTERN)
    is_local &= destinations.str.contains(NON_PUBLIC_PATTERN)
    pairs = zip(sources, destinations, strict=True)
    is_local |= pl.Series([get_subnet(a, wide=True) == get_subnet(b, wide=True) for a, b in pairs])
    rows = rows.join(ends.filter(is_local), ends.columns, "semi", maintain_order="left")
    return rows["frame", "time", "offset", "end", "layer", "wire_end"].drop_nulls("layer")
