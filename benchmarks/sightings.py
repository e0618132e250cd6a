"""An exchange of sightings between one real server and many light TLS clients.

    python benchmarks/sightings.py --sites 1000

The clients do all of a site's masking, on synthetic sketches. They share this process, so the wall
time includes their work. Bytes are those of the messages, without TLS and HTTP/2 framing.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import psutil

from fedids_client.masking.aggregation_client import SecureAggregationClient
from fedids_common.intel import MIN_PREVALENT_SITES, PrevalenceFilter, build_peer_sketch
from fedids_common.wire import channels
from fedids_common.wire.credentials import Credentials
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1 import sharing_pb2 as share_pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub
from fedids_server.rpc.operator_client import OperatorClient
from support.fleet import build_hello, enrol_site
from support.stack import Stack


class LightSite:
    def __init__(self, name: str, credentials: Credentials, peers: list[str]) -> None:
        self.aggregation = SecureAggregationClient(
            name, None, {"sight": lambda task: build_peer_sketch(peers, task.sight.day)}
        )
        self.aggregation.credentials = self.credentials = credentials
        self.bytes, self.first_task_time, self.result_time, self.common = (
            0,
            np.inf,
            0.0,
            PrevalenceFilter(),
        )

    async def exchange_sightings(self, address: str) -> None:
        tls = channels.create_channel_credentials(self.credentials)
        async with grpc.aio.secure_channel(address, tls, channels.CLIENT_OPTIONS) as channel:
            work = FederationStub(channel).Work(wait_for_ready=True)
            await work.write(build_hello(self.credentials, trains=False))
            await work.initial_metadata()
            task_handler = asyncio.create_task(self._answer_tasks(work))
            stream = FederationStub(channel).Confer()
            await stream.write(share_pb.Report(share={"has_history": True}))
            async for update in stream:
                self.bytes += update.ByteSize()
                if common := PrevalenceFilter(update.sightings.day, update.sightings.bits):
                    self.result_time, self.common = time.perf_counter(), common
                    break
            task_handler.cancel()

    async def _answer_tasks(self, work: grpc.aio.StreamStreamCall) -> None:
        async for task in work:
            self.first_task_time = min(self.first_task_time, time.perf_counter())
            reply = pb.FromSite(
                reply=pb.Reply(task=task.id, masked=self.aggregation.handle_step(task))
            )
            self.bytes += task.ByteSize() + reply.ByteSize()
            await work.write(reply)


def measure_exchange(sites: int, peers: int) -> dict[str, float]:
    vendor_ids = np.random.default_rng(0).zipf(
        1.2, (sites, peers)
    )  # a few vendors serve most devices
    used = [
        sorted({f"vendor-{number}.example" for number in site_peers}) for site_peers in vendor_ids
    ]
    with tempfile.TemporaryDirectory() as directory, Stack(Path(directory)) as stack:
        server = psutil.Process(stack.start_server("--clients", sites).process.pid)
        token = OperatorClient(stack.state_directory).issue_token(3600)
        fleet = [
            LightSite(f"site-{number}", enrol_site(stack, f"site-{number}", token), site_peers)
            for number, site_peers in enumerate(used)
        ]

        async def run_exchange() -> None:
            await asyncio.gather(*(site.exchange_sightings(stack.address) for site in fleet))

        before = sum(server.cpu_times()[:2])
        asyncio.run(run_exchange())
        cpu_seconds, summed_count = (
            sum(server.cpu_times()[:2]) - before,
            stack.get_status()["sighted_sites"],
        )
    users, common = Counter(peer for site_peers in used for peer in site_peers), fleet[0].common

    def get_published_share(minimum: int, maximum: int) -> float:
        return float(
            np.mean([peer in common for peer, n in users.items() if minimum <= n <= maximum])
        )

    return {
        "sites_summed": summed_count,
        "exchange_seconds": max(s.result_time for s in fleet)
        - min(s.first_task_time for s in fleet),
        "most_megabytes_a_site": max(site.bytes for site in fleet) / 1e6,
        "server_cpu_seconds": cpu_seconds,
        "common_peers_published": get_published_share(MIN_PREVALENT_SITES, sites),
        "peers_of_two_sites_published": get_published_share(2, 2),
        "peers_of_one_site_published": get_published_share(1, 1),
        "unused_peers_published": float(np.mean([f"{n}.invalid" in common for n in range(10**5)])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=1000)
    parser.add_argument("--peers", type=int, default=200, help="draws for each site")
    channels.raise_open_file_limit()
    figures = measure_exchange(**vars(parser.parse_args()))
    print(json.dumps({key: round(value, 5) for key, value in figures.items()}, indent=2))
