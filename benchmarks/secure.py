"""The cost of secure aggregation.

    python benchmarks/secure.py round FLOWER_PYTHON [--sites 100] [--rounds 3]
    python benchmarks/secure.py vector [--sites 1000] [--kilobytes 300]
    python benchmarks/secure.py accuracy DATA [--seeds 5]

`round` times fedids and Flower's SecAgg+ on exp1's network, with sites that return the weights
unchanged. fedids is a real server with all its sites in one other process, over mutual TLS,
and both ends write to disk. Flower is its simulation, on every core. It runs once with the same
graph and threshold, and once with few neighbours, which cannot tolerate a 1/3 dropout rate.

`vector` is one sum of 16-bit integers outside a run, with the server and all sites on one thread.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import fedids
from against_peers import run_flower
from fedids_client.masking.aggregation_client import SecureAggregationClient
from fedids_common.masking.encoding import MASKED_TASK_TYPES, encode_reply
from fedids_common.masking.graph import NeighborGraph
from fedids_common.plan import Plan
from fedids_common.wire.channels import raise_open_file_limit
from fedids_common.wire.credentials import get_common_name
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.masking.masked_sum import compute_masked_sum
from fedids_server.options import ServerOptions
from fedids_server.server import open_server
from support import fleet
from support.stack import Stack

FEW_SHARES = 11, 6  # share count and threshold


def make_masked_replier(directory, credentials, get_vector):
    """Return a fake client's reply function, which masks the vectors of `get_vector`."""
    name = get_common_name(credentials.parsed_certificate).removeprefix("site:")
    client = SecureAggregationClient(
        name, directory / name / "masks.fedids", dict.fromkeys(MASKED_TASK_TYPES, get_vector)
    )
    client.credentials = credentials

    def make_reply(task):
        masked = client.handle_step(task) if task.HasField("masking") else None
        return pb.Reply(task=task.id, masked=masked)

    return make_reply


def enrol_sites(stack, site_count, token=""):
    with ThreadPoolExecutor(4) as executor:
        names = (f"site-{index}" for index in range(site_count))
        return list(executor.map(partial(fleet.enrol_site, stack, token=token), names))


def time_secure_round(directory, site_count, round_count):
    start_times = {}

    def encode_idle_reply(task):
        if task.HasField("train"):
            start_times.setdefault(task.train.round, time.perf_counter())
        return encode_reply(
            task, Plan.model_validate_json(task.plan), fleet.make_minimal_reply(task)
        )

    async def run_clients(address, members):
        await asyncio.gather(
            *(
                fleet.run_fake_client(
                    address, member, make_masked_replier(directory, member, encode_idle_reply)
                )
                for member in members
            )
        )

    with Stack(directory) as stack:
        plan = "--secure", "--preset", "exp1", "--rounds", round_count + 1
        server = stack.start_server(
            *plan, "--clients", site_count, "--quorum", site_count, "--once"
        )
        asyncio.run(run_clients(stack.address, enrol_sites(stack, site_count)))
        assert server.wait() == 0, server.output
        assert server.output.count(f": {site_count} of {site_count} sites") == round_count + 1, (
            server.output
        )
    return statistics.median(np.diff(list(start_times.values())))


def compare_with_secagg(directory, arguments):
    fedids_seconds = time_secure_round(directory, arguments.sites, arguments.rounds)
    print(
        f"A secure round of {arguments.sites} idle sites: fedids {fedids_seconds:.2f} s", flush=True
    )
    graph = NeighborGraph(b"", [str(index) for index in range(arguments.sites)])
    for shares, threshold in (FEW_SHARES, (1 + len(graph.get_neighbors(0)), graph.threshold)):
        result = run_flower(
            arguments.python, "secagg", arguments.sites, arguments.rounds, shares, threshold
        )
        flower_seconds = result["seconds_per_round"]
        setting = f"{shares} shares and a threshold of {threshold}"
        print(
            f"Flower, {setting}: {flower_seconds:.2f} s, {flower_seconds / fedids_seconds:.1f}x",
            flush=True,
        )


async def time_vector_sum(directory, arguments):
    raise_open_file_limit()
    vector = np.random.default_rng(0).integers(0, 2**16, arguments.kilobytes * 500, np.uint16)
    async with open_server(
        directory / "server", Plan(), ServerOptions(listen="127.0.0.1:0")
    ) as server:
        stack = SimpleNamespace(directory=directory, address=server.address)
        token = server.members.issue_token(3600, arguments.sites)
        clients = [
            asyncio.create_task(
                fleet.run_fake_client(
                    server.address, member, make_masked_replier(directory, member, lambda _: vector)
                )
            )
            for member in await asyncio.to_thread(enrol_sites, stack, arguments.sites, token)
        ]
        while len(server.clients.get_connections()) < arguments.sites:
            await server.clients.changes.wait()
        tasks = dict.fromkeys(server.clients.get_connections(), pb.Task(survey={}))
        start_time = time.perf_counter()
        result = await compute_masked_sum(server.dispatcher, tasks, vector)
        seconds = time.perf_counter() - start_time
        server.clients.shutdown()
        await asyncio.gather(*clients)
    assert np.array_equal(result.total, vector * np.uint16(arguments.sites))
    kilobytes = (server.status.bytes_sent + server.status.bytes_received) / arguments.sites / 1000
    workload = f"{arguments.kilobytes} kB from {arguments.sites} sites"
    print(f"{workload}: {seconds:.1f} s, {kilobytes:.0f} kB per site")


def compare_accuracy(arguments):
    for seed in range(arguments.seeds):
        plain, secure = (
            fedids.train(arguments.data, seed=seed, split_seed=seed, secure=is_secure).metrics[
                "accuracy"
            ]
            for is_secure in (False, True)
        )
        points = 100 * (secure - plain)
        print(f"Seed {seed}: {plain:.2%}, secure {secure:.2%}, {points:+.2f} points", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="part", required=True)
    subparser = subparsers.add_parser("round")
    subparser.add_argument("python")
    subparser.add_argument("--sites", type=int, default=100)
    subparser.add_argument("--rounds", type=int, default=3)
    subparser = subparsers.add_parser("vector")
    subparser.add_argument("--sites", type=int, default=1000)
    subparser.add_argument("--kilobytes", type=int, default=300)
    subparser = subparsers.add_parser("accuracy")
    subparser.add_argument("data", type=Path)
    subparser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.part == "round":
            compare_with_secagg(Path(directory), arguments)
        elif arguments.part == "vector":
            asyncio.run(time_vector_sum(Path(directory), arguments))
        else:
            compare_accuracy(arguments)
