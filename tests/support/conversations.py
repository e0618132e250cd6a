"""Synthetic sites whose devices call named vendors, and perhaps a nameless controller."""

import json
import time

import numpy as np

from fedids_common.intel import PrevalenceFilter, build_peer_sketch
from fedids_detection.intel.feed import save_sightings
from fedids_detection.store import SensorStore
from fedids_flows.writing import write_labelled_log
from support.traffic import ANSWERED, DEVICE, START, make_flows, merge_flows

CONTROLLER = "203.0.113.77"
VENDORS = {f"api.vendor{index}.com": f"198.51.{index}.7" for index in range(8)}


def make_beacon(count=60, peer=CONTROLLER, port=443, **options):
    """Answered calls about every 23 seconds, which no rule reports."""
    jitter = np.random.default_rng(0).uniform(-3, 3, count)
    times = {"ts": lambda n: START + 60 + 23 * n + jitter[n]}
    return make_flows(count, port, peer=peer, like=ANSWERED, **{"service": "ssl"} | times | options)


def make_vendor_calls(seed):
    rng, parts = np.random.default_rng(seed), []
    for address in VENDORS.values():
        times = START + 20 + rng.exponential(rng.uniform(100, 1500), 40).cumsum()
        sizes = rng.integers(200, 9000, (2, 40)).tolist()
        columns = {"orig_bytes": sizes[0].__getitem__, "resp_bytes": sizes[1].__getitem__}
        columns["ts"] = times.tolist().__getitem__
        parts.append(make_flows(40, 443, peer=address, like=ANSWERED, service="ssl", **columns))
    return merge_flows(*parts)


def save_common_peers(state, peers):
    bits = np.packbits(build_peer_sketch(peers, 1)).tobytes()
    with SensorStore(state) as store:
        save_sightings(store, PrevalenceFilter(1, bits), time.time() + 3600)


def write_site(directory, *flows):
    """Write `flows` as the conn.log of `directory`, with a dns.log that names the vendors."""
    directory.mkdir(parents=True)
    write_labelled_log(merge_flows(*flows), directory / "conn.log")
    lookup = {"ts": START + 15.0, "id.orig_h": DEVICE, "id.orig_p": 5000, "proto": "udp"}
    lookup |= {"id.resp_h": "192.168.1.1", "id.resp_p": 53, "rcode_name": "NOERROR"}
    lookup |= {"_path": "dns", "uid": "D1"}
    rows = (lookup | {"query": name, "answers": [address]} for name, address in VENDORS.items())
    (directory / "dns.log").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return directory
