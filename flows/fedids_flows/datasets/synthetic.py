"""Synthetic traffic of a small IoT network, for demos and tests. No address is ever contacted.

The classes overlap deliberately: benign devices also poll their vendors, retry unreachable servers
and are refused, and some malicious flows look the same.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from fedids_base.seeds import create_rng
from fedids_flows.schema import BENIGN, FLOW_COLUMNS, LABEL_COLUMNS, MALICIOUS

_UID_PREFIX = "Synthetic"
START_TIME = 1_700_000_000.0
FLOWS_PER_SECOND = 2.0
ALL_DEVICES = range(24)
SCAN = "partofahorizontalportscan"


class Profile(NamedTuple):
    share: float
    family: str | None
    devices: range
    peer_count: int  # 0 means the router
    proto: str
    ports: tuple[int, ...]
    service: str | None
    answered: float  # the probability that a flow gets a response
    sent: int  # median payload sizes, in bytes
    received: int
    seconds: float
    timing: str = "random"  # or "regular", or "bursts"


TRAFFIC_PROFILES = (
    Profile(14, None, ALL_DEVICES, 0, "udp", (53,), "dns", 0.97, 40, 110, 0.02),
    Profile(6, None, ALL_DEVICES, 4, "udp", (123,), "ntp", 0.95, 48, 48, 0.03, "regular"),
    Profile(14, None, ALL_DEVICES, 30, "tcp", (443,), "ssl", 0.96, 1400, 5200, 2.0),
    Profile(5, None, range(16), 10, "tcp", (80, 8080), "http", 0.85, 260, 2500, 0.5),
    Profile(6, None, range(4, 20), 3, "tcp", (1883, 8883), None, 0.9, 180, 120, 8.0, "regular"),
    Profile(2, None, range(8), 0, "udp", (1900, 5353), None, 0.1, 300, 300, 3.0),
    Profile(1.5, None, ALL_DEVICES, 0, "icmp", (0,), None, 0.9, 56, 56, 0.01),
    Profile(1.5, None, range(2), 0, "tcp", (22, 23, 8080), None, 0.5, 900, 1800, 20.0),
    Profile(17, SCAN, range(20, 22), 10**6, "tcp", (23, 2323, 22, 8080), None, 0.03, 20, 60, 2.0),
    Profile(4, "okiru", range(22, 23), 10**6, "tcp", (37215, 52869), None, 0.02, 600, 200, 1.0),
    Profile(10, "ddos", range(21, 23), 2, "tcp", (80,), "http", 0.1, 200, 600, 0.3, "bursts"),
    Profile(7, "ddos", range(21, 23), 2, "udp", (53, 123, 27015), None, 0, 9000, 0, 1.0, "bursts"),
    Profile(7, "c&c", range(20, 24), 2, "tcp", (6667,), "irc", 0.6, 90, 240, 3.0, "regular"),
    Profile(
        3, "c&c-heartbeat", range(23, 24), 1, "tcp", (443,), "ssl", 0.9, 700, 2200, 1.5, "regular"
    ),
    Profile(1, "filedownload", range(20, 24), 2, "tcp", (80,), "http", 0.95, 150, 60000, 1.5),
    Profile(1, "attack", range(20, 22), 200, "tcp", (22, 23), None, 0.9, 600, 1500, 6.0),
)


def is_synthetic(flows: pl.DataFrame) -> bool:
    """Return whether any of `flows` has a generated uid, which is kept when flows are saved."""
    return "uid" in flows.columns and bool(flows["uid"].str.starts_with(_UID_PREFIX).any())


def generate_flows(rows: int, seed: int) -> pl.DataFrame:
    """Generate `rows` labelled flows in time order, reproducibly for `seed`."""
    rng = create_rng(seed, "synthetic flows")
    shares = np.array([profile.share for profile in TRAFFIC_PROFILES])
    counts = rng.multinomial(rows, shares / shares.sum())
    span = max(rows / FLOWS_PER_SECOND, 600)
    parts = [_generate_part(index, count, span, rng) for index, count in enumerate(counts.tolist())]
    serial = pl.int_range(pl.len()).cast(pl.String).str.zfill(8)
    flows = pl.concat(parts).sort("ts", maintain_order=True)
    flows = flows.with_columns(uid=f"{_UID_PREFIX}{abs(seed)}x" + serial)
    return flows.select(name for name in FLOW_COLUMNS | LABEL_COLUMNS if name != "flow_gap")


def _generate_part(index: int, count: int, span: float, rng: np.random.Generator) -> pl.DataFrame:
    profile = TRAFFIC_PROFILES[index]
    tcp, icmp = profile.proto == "tcp", profile.proto == "icmp"
    device = np.resize(profile.devices, count)
    peer = rng.integers(profile.peer_count or 1, size=count)
    if profile.timing == "regular":
        peer = device % profile.peer_count
    answered = rng.random(count) < profile.answered
    refused = tcp & ~answered & (rng.random(count) < 0.12)
    reset = tcp & answered & (rng.random(count) < 0.1)

    def sample_lognormal(median: float) -> np.ndarray:
        return median * rng.lognormal(0, 0.7 if tcp else 0.25, count)

    sent = sample_lognormal(profile.sent).astype(np.int64) * (answered | (not tcp))
    received = sample_lognormal(profile.received).astype(np.int64) * answered
    syn_count = np.where(refused, 1, rng.choice([1, 1, 2, 3], count))
    data_pkts = 1 + sent // 1200 + tcp * (3 + received // 2800)
    orig_pkts = np.where(tcp & ~answered, syn_count, data_pkts)
    resp_pkts = answered * (1 + received // 1400 + tcp * 3) + refused
    header = 52 if tcp else 28
    outcome = np.select([reset, answered, refused], [0, 1, 2], 3)
    histories = ("ShADadR", "ShADadFf", "Sr", "S") if tcp else (None, "Dd", None, "D")
    is_single_packet = pl.col("orig_pkts") + pl.col("resp_pkts") == 1  # Zeek leaves these unset
    return pl.DataFrame(
        {
            "ts": START_TIME + span * _sample_start_times(profile, count, rng),
            "id.orig_h": "192.168.1." + pl.Series(device + 100).cast(pl.String),
            "id.orig_p": np.full(count, 8) if icmp else rng.integers(32768, 61000, count),
            "id.resp_h": _generate_peer_addresses(index, peer),
            "id.resp_p": rng.choice(profile.ports, count),
            "duration": np.where(
                answered | (not tcp),
                sample_lognormal(profile.seconds),
                2.0 ** (syn_count - 1) - 1 + sample_lognormal(0.02),
            ),
            "orig_bytes": sent,
            "resp_bytes": received,
            "conn_state": pl.Series(["RSTO", "SF", "REJ", "S0"]).gather(outcome),
            "history": pl.Series(histories).gather(outcome),
            "orig_pkts": orig_pkts,
            "orig_ip_bytes": sent + header * orig_pkts,
            "resp_pkts": resp_pkts,
            "resp_ip_bytes": received + header * resp_pkts,
        }
    ).with_columns(
        pl.col("ts").round(6),
        pl.when(~is_single_packet).then(pl.col("duration").round(6)),
        pl.when(~is_single_packet).then(pl.col("orig_bytes", "resp_bytes")),
        proto=pl.lit(profile.proto),
        service=pl.when(pl.col("orig_bytes") > 0).then(pl.lit(profile.service, pl.String)),
        conn_state=pl.lit("OTH") if icmp else pl.col("conn_state"),
        history=pl.lit(None, pl.String) if icmp else pl.col("history"),
        missed_bytes=pl.lit(0, pl.Int64),
        label=pl.lit(MALICIOUS if profile.family else BENIGN),
        family=pl.lit(profile.family, pl.String),
    )


def _sample_start_times(profile: Profile, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` start times for `profile`, as fractions of the whole time span."""
    if profile.timing == "regular":
        return (np.arange(count) + rng.uniform(0, 0.05, count)) / max(count, 1)
    if profile.timing == "bursts":
        starts = rng.uniform(0, 0.99, 8)[rng.integers(8, size=count)]
        return starts + rng.uniform(0, 0.01, count)
    return rng.random(count)


def _generate_peer_addresses(index: int, peer: np.ndarray) -> pl.Series:
    if not TRAFFIC_PROFILES[index].peer_count:
        return pl.repeat("192.168.1.1", len(peer), eager=True)
    hashes = (peer + 1_000_003 * index) * 2_654_435_761 % 2**32
    octets = (23 + (hashes >> 24) % 72, hashes >> 16 & 255, hashes >> 8 & 255, 1 + hashes % 254)
    columns = [pl.Series(str(position), octet) for position, octet in enumerate(octets)]
    return pl.select(pl.concat_str(columns, separator=".")).to_series()
