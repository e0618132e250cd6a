"""The headers below IP: link layers, tags, labels, and the encapsulations of remote mirrors."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fedids_flows.meter.frames import LINK_ETHERNET, LINK_RAW, Buffer, Integers

# A layer is an EtherType, LINK plus a link type, or else negative.
IPV4, ARP, IPV6, LINK = 0x0800, 0x0806, 0x86DD, 0x10000
ETHERNET, RAW_IP, COOKED, COOKED_V2 = LINK + LINK_ETHERNET, LINK + LINK_RAW, LINK + 113, LINK + 276
TRUNCATED, VXLAN, GRE, TZSP, _TZSP_TAG, _LLC, _OTHER_LLC, _OTHER_WIFI, _UNKNOWN = range(-9, 0)
_PPP, _WIFI, _MPLS = LINK + 9, LINK + 105, 0x8847
MAX_LAYERS = 24

# Takes the offsets of a layer's headers, and returns the next layers and the headers' sizes.
type Parser = Callable[[Buffer, Integers], tuple[Integers | int, Integers | int]]


def strip_link_headers(
    buffer: Buffer, layers: Integers, offsets: Integers, ends: Integers
) -> tuple[Integers, Integers, Integers]:
    """Skip the `layers` at `offsets`, in frames that end at `ends`, up to IP or an unknown layer.

    Return those layers, their offsets, and the source and destination MACs, with 0 for unknown.
    """
    layers, offsets, macs = layers.copy(), offsets.copy(), np.zeros((2, len(layers)), np.int64)
    active = np.arange(len(layers))
    for _ in range(MAX_LAYERS):
        active = active[np.isin(layers[active], list(_PARSERS))]
        if not len(active):
            break
        current = layers[active]
        for layer in np.unique(current).tolist():
            rows = active[current == layer]
            for side, mac_offset in enumerate(_MAC_OFFSETS.get(layer, ())):
                macs[side, rows] = buffer.read(offsets[rows] + mac_offset, 8) >> 16 & 2**48 - 1
            layers[rows], sizes = _PARSERS[layer](buffer, offsets[rows])
            offsets[rows] += sizes
        layers[active[offsets[active] >= ends[active]]] = TRUNCATED
    return layers, offsets, macs


def describe_layer(layer: int) -> str:
    if layer in _NAMES or layer < 0:
        return _NAMES.get(layer, "unknown link-layer payload")
    return f"link type {layer - LINK}" if layer >= LINK else f"EtherType {layer:#06x}"


def _parse_typed(
    buffer: Buffer, offsets: Integers, type_offset: int, size: int
) -> tuple[Integers, int]:
    """Parse headers of `size` bytes with an EtherType, or else a length, at `type_offset`."""
    types = buffer.read(offsets + type_offset, 2)
    return np.where(types <= 1500, _LLC, types), size


def _parse_llc(buffer: Buffer, offsets: Integers) -> tuple[Integers, Integers]:
    is_snap = (buffer.read(offsets, 4) == 0xAAAA0300) & (buffer.read(offsets + 4, 2) == 0)
    return np.where(is_snap, buffer.read(offsets + 6, 2), _OTHER_LLC), np.where(is_snap, 8, 0)


def _parse_raw_ip(buffer: Buffer, offsets: Integers) -> tuple[Integers, int]:
    versions = buffer.read(offsets) >> 4
    return np.select([versions == 4, versions == 6], [IPV4, IPV6], _UNKNOWN), 0


def _parse_ppp(buffer: Buffer, offsets: Integers) -> tuple[Integers, Integers]:
    sizes = np.where(buffer.read(offsets, 2) == 0xFF03, 4, 2)
    protocols = buffer.read(offsets + sizes - 2, 2)
    return np.where(np.isin(protocols, (0x21, 0x57)), RAW_IP, _UNKNOWN), sizes


def _parse_wifi(buffer: Buffer, offsets: Integers) -> tuple[Integers, Integers]:
    control = buffer.read(offsets, 2)
    is_clear_data = control & 0x4C40 == 0x0800
    sizes = 24 + 6 * (control & 3 == 3) + 2 * (control >> 15) + 4 * (control & 0x8080 == 0x8080)
    return np.where(is_clear_data, _LLC, _OTHER_WIFI), sizes * is_clear_data


def _parse_gre(buffer: Buffer, offsets: Integers) -> tuple[Integers, Integers]:
    """Parse GRE and ERSPAN. Type I has no sequence number and no header of its own."""
    flags, is_type_3 = buffer.read(offsets), buffer.read(offsets + 2, 2) == 0x22EB
    sizes = 4 + 4 * np.bitwise_count(flags & 0xB0).astype(np.int64)
    trailer = buffer.read(offsets + sizes + 10, 2)  # with the frame type, and a subheader's flag
    sizes += np.where(is_type_3, 12 + 8 * (trailer & 1), 8 * (flags >> 4 & 1))
    return np.where(is_type_3 & (trailer >> 10 & 31 == 2), RAW_IP, ETHERNET), sizes


def _parse_tzsp_tag(buffer: Buffer, offsets: Integers) -> tuple[Integers, Integers]:
    tags = buffer.read(offsets)  # 0 is padding, and 1 is the last
    sizes = np.where(tags <= 1, 1, 2 + buffer.read(offsets + 1))
    return np.where(tags == 1, ETHERNET, _TZSP_TAG), sizes


_PARSERS: dict[int, Parser] = {
    ETHERNET: partial(_parse_typed, type_offset=12, size=14),
    COOKED: partial(_parse_typed, type_offset=14, size=16),
    COOKED_V2: partial(_parse_typed, type_offset=0, size=20),
    # Cisco HDLC, and VLAN tags
    **dict.fromkeys(
        (LINK + 104, 0x8100, 0x88A8, 0x9100, 0x9200), partial(_parse_typed, type_offset=2, size=4)
    ),
    **dict.fromkeys((RAW_IP, LINK + 12, LINK + 14, LINK + 228, LINK + 229), _parse_raw_ip),
    **dict.fromkeys((LINK + 0, LINK + 108), lambda *_: (RAW_IP, 4)),  # BSD's loopback
    **dict.fromkeys((_PPP, LINK + 50), _parse_ppp),
    **dict.fromkeys((0x8864, LINK + 51), lambda *_: (_PPP, 6)),  # PPPoE
    LINK + 127: lambda buffer, offsets: (_WIFI, buffer.read(offsets + 2, 2, "<")),  # radiotap
    _WIFI: _parse_wifi,
    _LLC: _parse_llc,
    _MPLS: lambda buffer, offsets: (np.where(buffer.read(offsets + 2) & 1, RAW_IP, _MPLS), 4),
    VXLAN: lambda *_: (ETHERNET, 8),
    GRE: _parse_gre,
    TZSP: lambda *_: (_TZSP_TAG, 4),
    _TZSP_TAG: _parse_tzsp_tag,
}
_MAC_OFFSETS = {ETHERNET: (6, 0), COOKED: (6,), COOKED_V2: (12,)}  # of the source and destination
_NAMES = {
    TRUNCATED: "truncated or invalid header",
    _OTHER_LLC: "LLC (such as spanning tree)",
    _OTHER_WIFI: "802.11 without unencrypted data",
    0x888E: "EAPOL",
    0x88CC: "LLDP",
}
