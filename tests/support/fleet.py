"""Fake TLS clients that implement the protocol without training, and a load test that uses them."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import psutil

from fedids_client.identity import VERSIONS, Identity
from fedids_common.features import Pipeline
from fedids_common.model import scoring
from fedids_common.plan import Plan
from fedids_common.statistics import sketch
from fedids_common.statistics.moments import Moments
from fedids_common.wire import channels
from fedids_common.wire.credentials import Credentials, hash_authority
from fedids_common.wire.tensors import deserialize_groups, serialize_groups
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub
from fedids_server.rpc.operator_client import OperatorClient
from support.stack import Stack

ROW_COUNT = 100


def build_hello(credentials: Credentials, trains: bool = True) -> pb.FromSite:
    digest = hash_authority(credentials.authority)
    return pb.FromSite(hello=pb.Hello(versions=VERSIONS, trains=trains, authority_sha256=digest))


def make_minimal_reply(task: pb.Task) -> pb.Reply:
    """Build the smallest valid reply to `task`. A training task gets its weights back unchanged."""
    reply, body = pb.Reply(task=task.id, rows=ROW_COUNT), task.WhichOneof("body")
    if body == "train":
        reply.groups.extend(group for group in task.groups if not group.name.startswith("stage"))
    elif body == "survey":
        reply.survey.classes.update(benign=ROW_COUNT // 2, malicious=ROW_COUNT // 2)
    elif body in ("summarise", "profile"):
        pipeline = load_pipeline(task)
        stage = Moments() if body == "profile" else pipeline.next_stage
        summary = stage.summarize(np.zeros((ROW_COUNT, pipeline.width)))
        reply.groups.extend(serialize_groups({"summary": summary}))
    elif body == "sketch":
        empty_sketch = sketch.make_empty_sketch(load_pipeline(task).width)
        reply.groups.extend(serialize_groups({"sketch": empty_sketch}))
    elif body in ("evaluate", "compare"):
        reply.rows = 0
        reply.groups.extend(serialize_groups({"counts": scoring.make_empty_counts(2)}))
    return reply


def load_pipeline(task: pb.Task) -> Pipeline:
    return Pipeline.from_plan(Plan.model_validate_json(task.plan), deserialize_groups(task.groups))


def enrol_site(stack: Stack, name: str, token: str = "") -> Credentials:
    token = token or (stack.state_directory / "join.token").read_text()
    return Identity(stack.directory / name, name, token).ensure_credentials(stack.address)


async def run_fake_client(
    address: str,
    credentials: Credentials,
    make_reply: Callable[[pb.Task], pb.Reply] = make_minimal_reply,
) -> None:
    """Open a connection to `address` and reply to tasks until the server closes it."""
    tls = channels.create_channel_credentials(credentials)
    async with grpc.aio.secure_channel(address, tls, channels.CLIENT_OPTIONS) as channel:
        call = FederationStub(channel).Work(wait_for_ready=True)
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await call.write(build_hello(credentials))
            async for task in call:
                await call.write(pb.FromSite(reply=make_reply(task)))


class _UsageSample(NamedTuple):
    cpu_seconds: float
    megabytes: float
    descriptor_count: int


def measure_fleet(client_count: int, round_count: int, preset: str = "exp1") -> dict[str, float]:
    """Measure the round duration and the resource usage of a server with fake clients.

    Each round is timed from its start to the start of the next, which includes the checkpoint.
    """
    with tempfile.TemporaryDirectory() as directory, Stack(Path(directory)) as stack:
        options = "--preset", preset, "--fraction", 1, "--rounds", round_count + 2, "--once"
        server = stack.start_server(*options, "--clients", client_count, "--quorum", client_count)
        process = psutil.Process(server.process.pid)
        enrolment_start = time.perf_counter()
        # Enrolment is rate-limited per token.
        tokens = [OperatorClient(stack.state_directory).issue_token(3600) for _ in range(4)]
        with ThreadPoolExecutor(4) as executor:
            names = (f"site-{index}" for index in range(client_count))
            members = list(executor.map(partial(enrol_site, stack), names, cycle(tokens)))
        enrolment_seconds = time.perf_counter() - enrolment_start
        round_starts: list[float] = []
        samples: list[_UsageSample] = []
        peak_megabytes: list[float] = []

        def sample_and_reply(task: pb.Task) -> pb.Reply:
            if task.HasField("train") and task.train.round > 1:  # round 1 is a warm-up
                round_starts.append(time.perf_counter())
                if task.train.round in (2, 2 + round_count // 10, 2 + round_count):
                    cpu_seconds, rss = sum(process.cpu_times()[:2]), process.memory_info().rss
                    samples.append(_UsageSample(cpu_seconds, rss / 1e6, process.num_fds()))
            if task.HasField("deliver"):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_megabytes.append(int(status.split("VmHWM:")[1].split()[0]) / 976.6)
            return make_minimal_reply(task)

        async def run_clients() -> None:
            observer = run_fake_client(stack.address, members[0], sample_and_reply)
            others = (run_fake_client(stack.address, credentials) for credentials in members[1:])
            await asyncio.gather(observer, *others)

        asyncio.run(run_clients())
        assert server.wait() == 0, server.output
        assert server.output.count(f"{client_count} of {client_count} sites") == round_count + 2
    first, early, last = samples[0], samples[-2], samples[-1]
    return {
        "clients": client_count,
        "rounds": round_count,
        "seconds_per_round": statistics.median(np.diff(round_starts)),
        "slowest_round_seconds": max(np.diff(round_starts)),
        "server_cpu_seconds_per_round": (last.cpu_seconds - first.cpu_seconds) / round_count,
        "enrolment_seconds": enrolment_seconds,
        "megabytes_after_a_tenth": early.megabytes,
        "megabytes_at_last_round": last.megabytes,
        "peak_megabytes": peak_megabytes[-1],
        "descriptors_after_a_tenth": early.descriptor_count,
        "descriptors_at_last_round": last.descriptor_count,
    }
