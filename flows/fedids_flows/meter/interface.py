"""Live capture through Linux's TPACKET_V3 ring, which needs no system call for each packet."""

import mmap
import os
import shutil
import socket
import struct
import subprocess
import sys

import numpy as np

from fedids_flows.meter.frames import (
    LINK_ETHERNET,
    LINK_RAW,
    SECOND,
    Buffer,
    Frames,
    find_records,
    view_lengths,
)

# A block holds a coalesced packet of 64 KiB. On a quiet link, the ring lasts for a minute.
BLOCK_BYTES, BLOCK_COUNT, BLOCK_TIMEOUT_MS = 128 << 10, 256, 250
# From linux/if_packet.h, linux/if_ether.h and linux/if_arp.h.
_SOL_PACKET, _ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 263, 1, 5, 6, 10
_IGNORE_OUTGOING, _TPACKET_V3, _PROMISCUOUS, _ALL_PROTOCOLS = 23, 2, 1, 3
_ETHERNET, _LOOPBACK = 1, 772
_BLOCK_HEADER = struct.Struct("8x4I")  # status, packet count, first offset, and size
_OPEN_SOCKET = """
import socket
packet_socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
socket.send_fds(socket.socket(fileno=0), [b"."], [packet_socket.fileno()])
"""


class PacketRing:
    def __init__(self, interface: str) -> None:
        """Raise OSError if `interface` cannot be captured."""
        self._socket, self._next_block = _open_packet_socket(), 0
        sizes = BLOCK_BYTES, BLOCK_COUNT
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        request = struct.pack("7I", *sizes, *sizes, BLOCK_TIMEOUT_MS, 0, 0)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, request)
        self._ring = mmap.mmap(self._socket.fileno(), BLOCK_BYTES * BLOCK_COUNT)
        self._socket.bind((interface, _ALL_PROTOCOLS))
        if error := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(error, os.strerror(error))
        membership = struct.pack("iH10x", socket.if_nametoindex(interface), _PROMISCUOUS)
        self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
        hardware_type = self._socket.getsockname()[3]
        if hardware_type == _LOOPBACK:  # where each packet would be seen twice
            self._socket.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        self._is_ethernet = hardware_type in (_ETHERNET, _LOOPBACK)

    @property
    def is_filling(self) -> bool:
        """Whether an eighth of the ring is waiting to be read."""
        return self._is_complete((self._next_block + BLOCK_COUNT // 8) % BLOCK_COUNT)

    def read_frames(self) -> Frames:
        """Copy the blocks that the kernel has completed, and return them to it."""
        blocks: list[bytes] = []
        headers, size = [np.empty(0, np.int64)], 0
        while self._is_complete(self._next_block) and len(blocks) < BLOCK_COUNT:
            start = self._next_block * BLOCK_BYTES
            _, count, first, block_size = _BLOCK_HEADER.unpack_from(self._ring, start)
            blocks.append(self._ring[start : start + block_size])
            self._ring[start + 8 : start + 12] = bytes(4)
            self._next_block = (self._next_block + 1) % BLOCK_COUNT
            lengths = view_lengths(blocks[-1], 0, "=")
            headers.append(size + find_records(lengths, first, 0, count)[:-1])
            size += block_size
        buffer, starts = Buffer(*blocks), np.concatenate(headers)
        seconds, nanoseconds, captured_sizes, wire_sizes = (
            buffer.read(starts + offset, 4, "=") for offset in (4, 8, 12, 16)
        )
        link_offsets = buffer.read(starts + 24, 2, "=")
        offsets = link_offsets if self._is_ethernet else buffer.read(starts + 26, 2, "=")
        link_types = np.full(len(starts), LINK_ETHERNET if self._is_ethernet else LINK_RAW)
        sizes = (values - offsets + link_offsets for values in (captured_sizes, wire_sizes))
        times = seconds * SECOND + nanoseconds // 1000
        return Frames(buffer, times, link_types, starts + offsets, *sizes)

    def pop_drop_count(self) -> int:
        """Return the packets that found the ring full since the last call."""
        return int(struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))[1])

    def close(self) -> None:
        self._ring.close()
        self._socket.close()

    def _is_complete(self, block: int) -> bool:
        return bool(_BLOCK_HEADER.unpack_from(self._ring, block * BLOCK_BYTES)[0] & 1)


def _open_packet_socket() -> socket.socket:
    """Open the socket in a subprocess, since only the images' copy of Python has CAP_NET_RAW."""
    python = shutil.which(f"{os.path.realpath(sys.executable)}-capture") or sys.executable
    receiver, sender = socket.socketpair()
    with receiver, sender:
        command = [python, "-I", "-S", "-c", _OPEN_SOCKET]
        result = subprocess.run(command, stdin=sender.fileno(), capture_output=True, text=True)
        if result.returncode:
            raise OSError(0, result.stderr.strip().rpartition("\n")[2].rpartition("] ")[2])
        return socket.socket(fileno=socket.recv_fds(receiver, 1, 1)[1][0])
