"""Timeouts and quorums, with scripted sites on real connections."""

import time
from functools import partial

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedids_common.wire import channels
from fedids_proto.v1 import federation_pb2 as pb
from support.faults import parse_finished_rounds
from support.fleet import build_hello, enrol_site, make_minimal_reply, measure_fleet
from support.sites import (
    MINIMAL_PRESET_OPTIONS,
    get_error_line,
    limit_connections,
    shorten_ping_interval,
)
from support.stack import TIMEOUT_SECONDS, wait_until


def test_frozen_site_is_skipped_and_late_update_is_rejected(stack, connect_fake_site):
    stack.start_server(
        *MINIMAL_PRESET_OPTIONS, "--clients", 2, "--deadline", "1s", "--rounds", 10**5
    )
    connect_fake_site("quick")
    frozen = connect_fake_site("frozen", manual=True)
    task = frozen.wait_for_train_task()
    status = stack.wait_for_status(lambda status: status["round"] > task.train.round)
    assert status["last_round"]["completed"] == ["quick"]
    assert status["sites"]["frozen"]["problem"] == "no reply within 1 s"

    frozen.send(make_minimal_reply(task))
    assert frozen.wait_for_train_task().train.round > task.train.round
    assert stack.get_status()["refused"]["stale"] > status["refused"].get("stale", 0)


def test_site_with_one_stale_reply_per_round_stays_connected(stack, connect_fake_site):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--clients", 1, "--deadline", "10m")
    site = connect_fake_site("north", manual=True)
    for _ in range(30):  # more than the limit on stale replies between two tasks
        task = site.wait_for_train_task()
        site.send(pb.Reply(task=task.id ^ 1))
        site.send(make_minimal_reply(task))
    assert site.wait_for_train_task().train.round == 31


def test_update_counts_once_and_only_in_its_round(stack, connect_fake_site):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--clients", 1)
    site = connect_fake_site("north", manual=True)
    first = make_minimal_reply(site.wait_for_train_task())
    site.send(first)
    second = site.wait_for_train_task()
    unsolicited = make_minimal_reply(second)
    unsolicited.task ^= 1
    for reply in (first, unsolicited):
        site.send(reply)
    status = stack.wait_for_status(lambda status: status["refused"].get("stale") == 2)
    assert (status["round"], status["updates"]["completed"]) == (1, 1)
    for _ in range(50):
        site.send(first)
    assert "unsolicited replies" in site.wait_for_error().details()


def test_server_waits_for_quorum_and_resumes(stack, connect_fake_site):
    server = stack.start_server(
        *MINIMAL_PRESET_OPTIONS, "--clients", 2, "--grace", 0, "--rounds", 3, "--once"
    )
    for site in [connect_fake_site(name, manual=True) for name in ("north", "south")]:
        site.wait_for_train_task()
        site.close()
    status = stack.wait_for_status(lambda status: "quorum" in status["waiting_for"])
    assert (status["waiting_for"], status["round"]) == ("a quorum: 0 of 1 sites are available", 0)
    connect_fake_site("north")
    assert server.wait() == 0
    assert parse_finished_rounds(server) == [1, 2, 3]


def test_round_needs_quorum_of_valid_updates(stack, connect_fake_site):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--clients", 2, "--quorum", 2)
    connect_fake_site("good")
    bad = connect_fake_site("bad", manual=True)
    reply = make_minimal_reply(bad.wait_for_train_task())
    reply.rows = 10**9
    bad.send(reply)
    retry = bad.wait_for_train_task()
    assert retry.train.round == 1
    assert "1 of 2 replies are valid, and 2 must be (bad: " in stack.get_status()["waiting_for"]
    bad.send(make_minimal_reply(retry))
    assert bad.wait_for_train_task().train.round == 2


def test_new_connection_replaces_old_and_receives_its_task(stack, connect_fake_site):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--clients", 1)
    stale = connect_fake_site("north", manual=True)
    task = stale.wait_for_train_task()
    fresh = connect_fake_site("north", manual=True)
    assert fresh.wait_for_train_task() == task
    assert stale.wait_for_error().code() == grpc.StatusCode.ABORTED


def test_duplicate_client_exits(stack, tmp_path):
    stack.start_server("--clients", 2)
    first = stack.start_client("north")
    first.wait_for_output("Connected")
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/identity.json").write_bytes((tmp_path / "north/identity.json").read_bytes())
    clients = first, stack.start_client("north", "--state", tmp_path / "copy")
    (ended,) = wait_until(lambda: [item for item in clients if not item.process.is_alive()])
    assert "Another process has connected as north" in get_error_line(ended)


def test_model_over_four_mebibytes_is_sent_and_received(stack, connect_fake_site):
    server = stack.start_server(
        *MINIMAL_PRESET_OPTIONS, "--set", "hidden=[1024,1024,128]", "--rounds", 1, "--once"
    )
    site = connect_fake_site("north", manual=True)
    task = site.wait_for_train_task()
    assert task.ByteSize() > 4 * 2**20
    site.send(make_minimal_reply(task))
    assert server.wait() == 0


@pytest.mark.parametrize("size", [100, channels.MAX_MESSAGE_BYTES + 1])
def test_malformed_or_oversized_message_ends_only_its_call(stack, connect_fake_site, size):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--clients", 2)
    unlimited_options = [
        option for option in channels.CLIENT_OPTIONS if "send_message" not in option[0]
    ]
    tls = channels.create_channel_credentials(credentials := enrol_site(stack, "bad"))
    with grpc.secure_channel(stack.address, tls, unlimited_options) as channel:
        work = channel.stream_stream("/fedids.v1.Federation/Work")
        call = work(
            iter([build_hello(credentials).SerializeToString(), b"\xff" * size]),
            timeout=TIMEOUT_SECONDS,
        )
        assert call.code() != grpc.StatusCode.DEADLINE_EXCEEDED
    assert stack.get_status()["refused"] == ({"malformed": 1} if size == 100 else {})
    connect_fake_site("bad"), connect_fake_site("good")
    assert stack.wait_for_status(lambda status: status["model"])["updates"]["dropped"] == 0


def test_connection_over_limit_is_rejected(stack):
    stack.start_server(
        *MINIMAL_PRESET_OPTIONS, "--clients", 9, prepare=partial(limit_connections, 4)
    )
    credentials = enrol_site(stack, "north")
    connections = [channels.open_channel(stack.address, credentials) for _ in range(5)]
    check = [partial(HealthStub(item).Check, HealthCheckRequest()) for item in connections]
    for call in check[:4]:
        call(wait_for_ready=True, timeout=TIMEOUT_SECONDS)
    with pytest.raises(grpc.RpcError):
        check[4](timeout=TIMEOUT_SECONDS)
    connections[0].close()
    check[4](wait_for_ready=True, timeout=TIMEOUT_SECONDS)


def test_idle_site_is_not_disconnected_for_pings(stack):
    server = stack.start_server("--clients", 2, prepare=shorten_ping_interval)
    site = stack.start_client("north", prepare=shorten_ping_interval)
    site.wait_for_output("Connected")
    time.sleep(40 * channels.PING_SECONDS / 100)
    assert stack.get_status()["sites"]["north"]["connected"]
    assert server.output.count("north has connected") == 1


def test_descriptor_count_is_stable_over_rounds():
    measurements = measure_fleet(client_count=10, round_count=100)
    assert measurements["descriptors_at_last_round"] <= measurements["descriptors_after_a_tenth"]


def test_descriptor_count_is_stable_over_reconnections(stack, connect_fake_site):
    server = psutil.Process(stack.start_server("--clients", 2).process.pid)
    connect_fake_site("north").close()
    before = server.num_fds()
    for _ in range(20):
        connect_fake_site("north").close()
    wait_until(lambda: server.num_fds() <= before)
