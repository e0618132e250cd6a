"""The rate of the whole `fedids detect` command on captures, against nfstream alone.

Run: python benchmarks/packets.py [SCALE]

nfstream runs with `statistical_analysis` and one meter, and its flows are discarded. Each capture
is a short one, repeated at later times. All are synthetic, apart from IoT-23's capture 4-1, which
is used if $FEDIDS_TEST_DATA has it. `speedup` is nfstream's time over that of `detect`.

As root, it then replays the TLS calls on a veth pair in a new network namespace, as fast as one
process can, and gives the share that `detect --interface` dropped.
"""

import gzip
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.request import urlopen

import dpkt

from support.monitoring import wait_until
from support.packets import TLS_SERVER_HELLO, CaptureBuilder, build_client_hello

type Frames = list[tuple[float, bytes]]
LIVE_SECONDS, METRICS = 10, "127.0.0.1:9464"
NFSTREAM = """
import sys, nfstream
for _ in nfstream.NFStreamer(sys.argv[1], statistical_analysis=True, n_meters=1): pass
"""


def build_workloads() -> Iterator[tuple[str, Frames, int]]:
    """Yield the name, the frames to repeat, and the packet count of each capture."""
    downloads, calls, scan, lookups = (CaptureBuilder() for _ in range(4))
    client_hello = build_client_hello("cloud.example.com")
    for index in range(2000):
        offset, device = index / 10, f"192.168.7.{20 + index % 20}"
        peer = f"203.0.{index >> 8}.{index & 255}"
        for builder in (calls, lookups):
            builder.add_dns_lookup(offset, device, f"host{index}.example.com", peer)
        scan.add_tcp_connection(offset, "192.168.7.20", peer, 23, "S0")
        for builder in (calls, downloads)[: 1 + (index < 20)]:
            add_segment = builder.add_tcp_connection(
                offset, device, peer, 443, "S1", client_hello, TLS_SERVER_HELLO
            )
            for number in range(4 if builder is calls else 500):
                add_segment(offset + 1 + number / 50, 1, 0x18, b"\x17\3\3\5\x73" + bytes(1395))
                add_segment(offset + 1.01 + number / 50, 0, 0x10)
    yield "downloads", downloads.frames, 600_000
    yield "short TLS calls", calls.frames, 400_000
    yield "scan", scan.frames, 100_000
    yield "DNS", lookups.frames, 150_000
    real = Path(
        os.environ.get("FEDIDS_TEST_DATA", "../shared/data"), "formats/iot23-4-1-hue.pcap.gz"
    )
    if real.exists():
        with gzip.open(real) as file:
            yield "IoT-23 4-1", [(float(ts), data) for ts, data in dpkt.pcap.Reader(file)], 600_000


def write_repeated(frames: Frames, packet_count: int, path: Path) -> None:
    frames = sorted(frames)
    period = frames[-1][0] - frames[0][0] + 400
    with path.open("wb") as file:
        dpkt.pcap.Writer(file, 65535).writepkts(
            (frames[index][0] + repetition * period, frames[index][1])
            for repetition, index in (divmod(n, len(frames)) for n in range(packet_count))
        )


def get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def time_command(*command: str | Path) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of `command`."""
    start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds


def replay_live() -> None:
    """Run in a network namespace of its own."""
    for step in ("add in type veth peer name out", "set in up", "set out up", "set lo up"):
        subprocess.run(["ip", "link", *step.split()], check=True)
    frames = sorted(next(frames for name, frames, _ in build_workloads() if "TLS" in name))
    command = [sys.executable, "-m", "fedids", "detect", "--interface", "in", "--metrics", METRICS]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sensor,
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender,
    ):
        try:
            sender.bind(("out", 0))
            wait_until(lambda: " 0003 " in Path("/proc/net/packet").read_text())
            start_time, repetition = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start_time) < LIVE_SECONDS:
                network = bytes([203, repetition := repetition + 1])  # for new connections
                for _, frame in frames:
                    sender.send(frame.replace(b"\xcb\0", network, 1))
            time.sleep(2)
            metrics = urlopen(f"http://{METRICS}/metrics").read().decode()
        finally:
            sensor.terminate()
    drop_count = float(metrics.split("\nfedids_detect_dropped_packets_total ")[1].split()[0])
    sent_count = repetition * len(frames)
    result = {
        "capture": "live",
        "sent_per_second": round(sent_count / seconds),
        "dropped_share": round(drop_count / sent_count, 3),
        "read_per_cpu_second": round((sent_count - drop_count) / get_child_cpu_seconds()),
    }
    print(json.dumps(result))


def main(scale: float) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "capture.pcap")
        for name, frames, unscaled_count in build_workloads():
            write_repeated(frames, packet_count := int(unscaled_count * scale), path)
            seconds, cpu_seconds = time_command(sys.executable, "-m", "fedids", "detect", path)
            peer_seconds, peer_cpu_seconds = time_command(sys.executable, "-c", NFSTREAM, path)
            result = {
                "capture": name,
                "packets": packet_count,
                "detect_per_second": round(packet_count / seconds),
                "nfstream_per_second": round(packet_count / peer_seconds),
                "speedup": round(peer_seconds / seconds, 1),
                "cpu_speedup": round(peer_cpu_seconds / cpu_seconds, 1),
                "cpu_seconds": round(cpu_seconds, 1),
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-namespace"] and [name for _, name in socket.if_nameindex()] == ["lo"]:
        replay_live()
    else:
        main(float(sys.argv[1]) if len(sys.argv) > 1 else 1)
        if not os.geteuid():
            subprocess.run(
                ["unshare", "--net", sys.executable, __file__, "--in-namespace"], check=True
            )
