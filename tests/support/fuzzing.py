"""A seeded fuzzer with memory and time limits: `python fuzzing.py TARGET CASE_COUNT [SEED]`.

Each case mutates a valid input. Any outcome but success or a handled error ends the process.
"""

import asyncio
import faulthandler
import gzip
import json
import logging
import random
import resource
import sys
import tempfile
import warnings
from collections import Counter
from compression import zstd
from pathlib import Path

import numpy as np
import polars as pl
from google.protobuf.message import DecodeError

from fedids_base.errors import FedidsError
from fedids_common.model import file as model_file
from fedids_common.model.file import Model
from fedids_common.planning.presets import make_plan
from fedids_common.tensors import InvalidMessageError, TensorLayout
from fedids_common.updates.compression import create_template, decompress_parameters
from fedids_common.updates.update import RoundContext
from fedids_common.wire.tensors import (
    TensorSchema,
    compress_tensors,
    deserialize_groups,
    serialize_groups,
)
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_records
from fedids_flows.writing import write_flows, write_labelled_log
from fedids_proto.v1 import federation_pb2 as pb

MAX_GROWTH_BYTES = 2**30
TIMEOUT_SECONDS = 30  # per case
FLOWS = generate_flows(200, 1)
TOKENS = [b"", b"\0", b"\n", b"\t", b",", b'"', b"-", b"\xff", b"nan", b"1e999", b"9" * 40]
TOKENS += [b"[" * 5000, b"#fields", b"{}", b"\xff\xff\xff\xff\x0f", b"\xef\xbb\xbf"]
RUN_TOKENS = [b"\n", b"x\n", b"}", b"{}\n", b",", b"\t", b'"', b" ", b"9", b"#\n"]
RUN_LENGTH = 100_000
VALUES = [None, -1, 0, 1, 1024, 10**30, 1e308, "", "x", "residual", "binned", "amino", "paper"]
VALUES += ["numeric", "family", "SGD", True, [], [1024] * 4, ["a"], ["a", "b", "c"], {}, {"a": 1}]


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(min(len(content), rng.choice([64, 600, 10**9])) + 1)
        patch = rng.choice([rng.choice(TOKENS), rng.randbytes(1), content[offset // 2 : offset]])
        content[offset : offset + rng.choice([0, 1, len(patch), len(patch), 8, 10**9])] = patch
    return bytes(content)


def mutate_fields(fields, rng):
    key = rng.choice(sorted(fields))
    is_nested = isinstance(fields[key], dict) and fields[key] and rng.random() < 0.9
    return fields | {key: mutate_fields(fields[key], rng) if is_nested else rng.choice(VALUES)}


def mutate_groups(groups, rng):
    group = rng.choice([name for name in groups if groups[name]])
    name = rng.choice(list(groups[group]))
    array = groups[group][name]
    if array.dtype == np.uint8:
        changed = np.frombuffer(mutate_bytes(array.tobytes(), rng), np.uint8)
    else:
        shapes = (), (0,), (1,), (50_000, 1), (1, 50_000), (2, 2, 2)
        changed = rng.choice(
            [
                array * np.nan,
                array * 0,
                -array,
                array + 3e38,
                array.T,
                array.astype(float),
                array.astype(np.float32),
            ]
            + [np.ones(shape, array.dtype) for shape in shapes]
        )
    return rng.choice(
        [groups | {group: groups[group] | {name: np.asarray(changed)}}] * 6
        + [groups | {group: {}}, {key: groups[key] for key in groups if key != group}]
    )


def write_exports(flows, directory):
    """Write `flows` as nfdump, nfstream and Argus do, and as the rows of a dns log."""
    endpoints = ["id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto"]
    flows = flows.with_columns(pl.int_range(30000, 30030).alias("id.orig_p"), proto=pl.lit("tcp"))

    def select_columns(names, **constants):
        table = flows.select(**dict(zip(names.split(), endpoints, strict=True)))
        return table.with_columns(**{name: pl.lit(value) for name, value in constants.items()})

    time = "2024-01-01 00:00:00.000"
    select_columns("sa sp da dp pr", ts=time, te=time, flg="...A..S.", ipkt=2, ibyt=90).write_csv(
        directory / "nfdump.csv"
    )
    netflow = select_columns(
        "src4_addr src_port dst4_addr dst_port proto", first=time, in_packets=2, in_bytes=90
    ).with_columns(tcp_flags=pl.lit("......S."), sampled=pl.int_range(30) % 2)
    (directory / "nfdump.json").write_text(json.dumps(netflow.to_dicts(), indent=1))
    select_columns(
        "src_ip src_port dst_ip dst_port protocol",
        **{f"bidirectional_{name}_seen_ms": 1704067200000 for name in ("first", "last")},
        src2dst_packets=2,
        dst2src_packets=1,
        application_name="TLS",
        application_is_guessed=0,
        requested_server_name="",
    ).write_csv(directory / "nfstream.csv")
    select_columns(
        "SrcAddr Sport DstAddr Dport Proto",
        StartTime=time.replace("-", "/"),
        State="SA_SA",
        TotPkts=3,
        SrcPkts=2,
        Label="flow=From-Botnet-V1",
    ).write_csv(directory / "argus.csv")
    dns = select_columns(" ".join(endpoints), ts=1.5, query="a.example", answers="::1", rcode=0)
    header = "#separator \\x09\n#path\tdns\n#fields\t"
    (directory / "dns.log").write_text(header + dns.write_csv(separator="\t"))


def read_records(path):
    return [table for records in stream_records(path, {}, ReadStats()) for table in records]


def fuzz_logs(directory):
    flows = FLOWS.head(30)
    write_labelled_log(flows, directory / "conn.log")
    for name in ("flows.csv", "flows.parquet"):
        write_flows(flows, directory / name)
    eve = flows.select(
        timestamp=pl.lit("2024-01-01T00:00:00.000000+0000"),
        event_type=pl.lit("flow"),
        src_ip="id.orig_h",
        dest_ip="id.resp_h",
        dest_port="id.resp_p",
        proto="proto",
        flow=pl.struct(pkts_toserver="orig_pkts", pkts_toclient="resp_pkts"),
    )
    eve.write_ndjson(directory / "eve.json")
    flows.write_ndjson(directory / "conn.json")
    write_exports(flows, directory)
    (directory / "conn.log.gz").write_bytes(
        gzip.compress((directory / "conn.log").read_bytes(), mtime=0)
    )
    valid = {path: path.read_bytes() for path in sorted(directory.iterdir())}
    assert all(sum(map(len, read_records(path))) == 30 for path in valid)

    def run_case(rng):
        path = rng.choice(list(valid))
        content = mutate_bytes(valid[path], rng)
        if rng.random() < 0.05:  # a long run of one token tests the limits
            offset = rng.choice([len(content), rng.randrange(len(content) + 1)])
            content = content[:offset] + rng.choice(RUN_TOKENS) * RUN_LENGTH + content[offset:]
        path.write_bytes(content)
        read_records(path)

    return run_case


def fuzz_packets(_):
    """Mutate every frame, and in half of the cases also the file around them."""
    sys.path.append(str(Path(__file__).parents[1]))
    from support import frames, packets

    builder, device, peer = packets.CaptureBuilder(), "192.168.7.20", "198.51.100.7"
    builder.add_dhcp_lease(0, device, b"camera")
    builder.add_dns_lookup(1, device, "example.com", peer)
    builder.add_tcp_connection(2, device, peer, 80, request=b"GET / HTTP/1.1\r\nHost: a.b\r\n\r\n")
    builder.add_ping(3, device, peer)
    valid = [frame[14:] for _, frame in builder.frames]
    valid += [frames.build_ip("fd00::1", "fd00::2", 0, b"\x11" + bytes(7) + valid[3][20:])]
    arp = frames.build_arp(device, "192.168.7.9")
    link_types, wrappers = zip(*frames.ENCAPSULATIONS.values(), strict=True)

    def run_case(rng):
        rows = [
            (index, rng.randrange(10**9), mutate_bytes(wrappers[index](rng.choice(valid)), rng))
            for index in rng.choices(range(len(wrappers)), k=rng.choice([1, 5, 500]))
        ]
        rows += [(0, rng.randrange(10**9), mutate_bytes(arp, rng))] * rng.randrange(2)
        content = rng.choice(
            [frames.build_pcapng(link_types, rows)] * 3
            + [frames.build_pcap(row[2] for row in rows)]
        )
        if rng.random() < 0.5:
            frames.read_capture(content[:12] + mutate_bytes(content[12:], rng))
        else:
            flows, _, stats = frames.read_capture(content)
            read_count = flows["orig_pkts"].sum() + flows["resp_pkts"].sum() + stats.other_records
            assert read_count + stats.undecoded_packets.total() == len(rows)

    return run_case


def fuzz_tensors(_):
    layout = TensorLayout({"weight": (3, 2), "bias": (3,), "count": ()})
    template = {"parameters": layout.unflatten(np.ones(layout.size, np.float32))}
    valid = pb.Reply(groups=serialize_groups(template)).SerializeToString()

    def run_case(rng):
        reply = pb.Reply.FromString(mutate_bytes(valid, rng) if rng.random() < 0.5 else valid)
        for tensor in reply.groups[0].tensors[: rng.randint(0, 1)] if reply.groups else ():
            tensor.shape[:] = rng.choices([0, 1, 2, 3, 6, 2**32 - 1], k=rng.randint(0, 5))
        if rng.random() < 0.5:
            deserialize_groups(reply.groups)
        else:
            assert TensorSchema(template).parse_vectors(reply.groups)["parameters"].shape == (10,)

    return run_case


def fuzz_updates(_):
    """Mutate the Zstandard frames of a quantized update, or replace them with larger content."""
    codes = np.arange(4000) % 7
    template = create_template(len(codes))
    groups = {"codes": {"move": codes.astype(np.int8)}, "step": {"move": np.ones(1, "f4")}}
    valid, schema = pb.Reply(groups=serialize_groups(groups)), TensorSchema(template)
    compress_tensors(valid.groups)
    context = RoundContext(make_plan(), 1, np.zeros(len(codes), "f4"))
    zeros = zstd.ZstdCompressor()
    bomb = b"".join(zeros.compress(bytes(2**24)) for _ in range(96)) + zeros.flush()  # 1.5 GiB

    def run_case(rng):
        reply = pb.Reply.FromString(valid.SerializeToString())
        tensor = rng.choice(reply.groups).tensors[0]
        resized = zstd.compress(rng.randbytes(rng.choice([0, 4, 3999, 4000, 4001])))
        tensor.data = rng.choice([mutate_bytes(tensor.data, rng), resized, bomb, tensor.data * 2])
        tensor.packed = rng.random() < 0.8
        parameters = decompress_parameters(schema.parse_vectors(reply.groups), context)
        assert parameters.shape == codes.shape

    return run_case


def train_one_round():
    """Run one round, and return the site, the tasks that it received, and the model."""
    from fedids_client.dataset import FlowSource
    from fedids_client.site import Site
    from fedids_common.training.compute import ComputeConfig
    from fedids_local.transports.inprocess import InProcessTransport
    from fedids_server.dispatch import TaskDispatcher
    from fedids_server.run.run import TrainingRun

    site = Site("north", FlowSource(lambda: [FLOWS]), compute=ComputeConfig(engine="plain"))
    tasks = []

    class RecordingTransport(InProcessTransport):
        async def send_task(self, name, task):
            tasks.append(task)
            return await super().send_task(name, task)

    async def run_training():
        plan = make_plan(rounds=1, epochs=1, strategy="scaffold")
        training_run = await TrainingRun.start(
            TaskDispatcher(RecordingTransport([site])), plan, None
        )
        await training_run.train(lambda *_: None, None)
        return await training_run.finalize()

    return site, tasks, asyncio.run(run_training()).model


def mutate_model(model, rng):
    """Mutate `model`, usually with a recomputed checksum so that later checks are reached."""
    header, groups = model.header.model_dump(mode="json"), model.groups
    if (chance := rng.random()) < 0.2:
        return mutate_bytes(model.to_bytes(), rng)
    if chance < 0.5:
        return model_file.FORMAT.pack(mutate_fields(header, rng), groups)
    return model_file.FORMAT.pack(header, mutate_groups(groups, rng))


def fuzz_models(_):
    model = train_one_round()[2]
    return lambda rng: Model.from_bytes(mutate_model(model, rng)).evaluate([FLOWS])


def fuzz_tasks(_):
    site, valid, model = train_one_round()
    valid += [pb.Task(plan=valid[-1].plan, **{kind: {}}) for kind in ("compare", "deliver")]

    def run_case(rng):
        task = pb.Task()
        task.CopyFrom(rng.choice(valid))
        task.run = rng.choice([task.run, str(rng.random())])
        if (kind := task.WhichOneof("body")) in ("compare", "deliver"):
            getattr(task, kind).model_file = mutate_model(model, rng)
        elif (chance := rng.random()) < 0.4:
            task.plan = json.dumps(mutate_fields(json.loads(task.plan), rng))
        elif chance < 0.8 and task.groups:
            groups = serialize_groups(mutate_groups(deserialize_groups(task.groups), rng))
            task.ClearField("groups")
            task.groups.extend(groups)
        else:
            task.ClearField("body")
            number = rng.choice([0, 1, 2**32 - 1])
            bodies = [{"survey": {}}, {"summarise": {}}, {"profile": {"class_index": number}}, {}]
            bodies += [{"train": {"round": number}}, {"evaluate": {"after_round": number}}]
            task.MergeFrom(pb.Task(**rng.choice(bodies)))
        if declined := site.handle(task).declined:
            raise FedidsError(declined)

    return run_case


TARGETS = {
    "logs": fuzz_logs,
    "tensors": fuzz_tensors,
    "updates": fuzz_updates,
    "models": fuzz_models,
    "tasks": fuzz_tasks,
    "packets": fuzz_packets,
}


def run_fuzzer(target, case_count, seed="1"):
    logging.disable()
    warnings.simplefilter("ignore")
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as directory:
        run_case = TARGETS[target](Path(directory))
        used_bytes = (
            int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
        )
        resource.setrlimit(
            resource.RLIMIT_DATA, (used_bytes + MAX_GROWTH_BYTES, used_bytes + MAX_GROWTH_BYTES)
        )
        for number in range(int(case_count)):
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            try:
                run_case(random.Random(f"{seed} {number}"))
                outcomes["accepted"] += 1
            except FedidsError, InvalidMessageError, DecodeError:
                outcomes["rejected"] += 1
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    run_fuzzer(*sys.argv[1:])
