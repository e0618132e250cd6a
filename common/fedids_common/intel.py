"""The intel that sites share: confirmed controllers, and sightings of long-used peers."""

import hashlib
import ipaddress
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fedids_common.tensors import Array
from fedids_flows.networks import NON_PUBLIC_PATTERN, parse_domain

CONTROLLER_TTL_SECONDS = 30 * 86400
MAX_CONTROLLERS_PER_SITE = 100
MIN_CORROBORATING_SITES = 2  # confirmations that override a peer's prevalence
BLOOM_CELL_COUNT, BLOOM_HASH_COUNT = 2**19, 4
MAX_SKETCH_PEERS = 1000  # per site
MIN_PREVALENT_SITES = 3  # sites that must report a peer for it to be prevalent
SIGHTINGS_TTL_DAYS = 7  # unless a later aggregation replaces the result


def is_public_host(peer: str) -> bool:
    """Return whether `peer` is one public address or domain, in the flow table's canonical form."""
    try:
        is_canonical = str(ipaddress.ip_address(peer)) == peer
    except ValueError:
        return parse_domain(peer) == peer
    return is_canonical and "%" not in peer and not re.search(NON_PUBLIC_PATTERN, peer)


def get_current_day() -> int:
    return int(time.time() // 86400)


def build_peer_sketch(peers: Iterable[str], day: int) -> Array:
    """Build a Bloom filter of `peers` with one byte per cell, so that sketches can be summed."""
    cells = np.zeros(BLOOM_CELL_COUNT, np.uint8)
    for peer in islice(peers, MAX_SKETCH_PEERS):
        cells[_get_cell_indices(peer, day)] = 1
    return cells


@dataclass(frozen=True)
class PrevalenceFilter:
    """A Bloom filter of the peers that several sites use. It cannot enumerate them."""

    day: int = 0
    bits: bytes = b""  # one bit per cell

    def __bool__(self) -> bool:
        return len(self.bits) == BLOOM_CELL_COUNT // 8

    def __contains__(self, peer: str) -> bool:
        if not self:
            return False
        return all(self.bits[i // 8] << i % 8 & 128 for i in _get_cell_indices(peer, self.day))


def _get_cell_indices(peer: str, day: int) -> list[int]:
    """Hash `peer` salted with `day`, so that a crafted collision lasts only one day."""
    digest = hashlib.sha256(f"{day} {peer}".encode()).digest()
    offsets = range(0, 4 * BLOOM_HASH_COUNT, 4)
    return [int.from_bytes(digest[offset : offset + 4]) % BLOOM_CELL_COUNT for offset in offsets]
