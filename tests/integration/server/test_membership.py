"""Token limits, authority rotation, the start of a run and rejoining, over real TLS."""

import contextlib
import json
import re
import signal
import sqlite3

import grpc
import pytest

from fedids_common.wire import channels
from fedids_common.wire.credentials import Credentials
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub, OperatorStub
from fedids_server.rpc.operator_client import OperatorClient
from support.fleet import build_hello, enrol_site
from support.sites import (
    MINIMAL_PRESET_OPTIONS,
    SHORT_RUN_OPTIONS,
    capture_rpc_error,
    get_error_line,
    read_model_number,
)
from support.stack import wait_until
from support.traffic import format_zeek_log, get_host_address, make_flows


def read_startup_token(stack):
    return (stack.state_directory / "join.token").read_text()


def load_credentials(stack, name):
    return Credentials.load(stack.directory / name / "identity.json")


@contextlib.contextmanager
def connect_watcher(stack, name):
    hello = build_hello(credentials := enrol_site(stack, name), trains=False)
    with channels.open_channel(stack.address, credentials) as channel:
        call = FederationStub(channel).Work(iter([hello]))
        call.initial_metadata()
        yield


def test_startup_tokens_share_client_limit_across_restarts(stack):
    server = stack.start_server("--clients", 3)
    first = read_startup_token(stack)
    enrol_site(stack, "outsider", OperatorClient(stack.state_directory).issue_token(600, 1))
    enrol_site(stack, "a")
    server.kill()
    server = stack.start_server("--clients", 3)
    enrol_site(stack, "b", first), enrol_site(stack, "c")
    server.kill()
    server = stack.start_server("--clients", 3)
    server.wait_for_output("0 of its 3 uses")
    for token in (first, read_startup_token(stack)):
        assert "used up" in capture_rpc_error(enrol_site, stack, "d", token).details()

    # A member needs no second use, the operator can add one, and a revocation frees one.
    key = load_credentials(stack, "a").key
    (stack.directory / "a/identity.json").unlink()
    (stack.directory / "a/new-key.pem").write_text(key)
    assert enrol_site(stack, "a").key == key
    enrol_site(stack, "d", OperatorClient(stack.state_directory).issue_token(600, 1))
    OperatorClient(stack.state_directory).revoke("c")
    server.kill()
    stack.start_server("--clients", 3)
    enrol_site(stack, "e")
    assert "used up" in capture_rpc_error(enrol_site, stack, "f").details()


def test_rotation_moves_all_sites_and_then_rejects_old_authority(stack):
    server = stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 2)
    north, south = stack.start_client("north"), stack.start_client("south")
    stack.wait_for_status(lambda status: status["model"])
    south.kill()
    old, token = load_credentials(stack, "north"), read_startup_token(stack)
    old_operator = Credentials.load(stack.state_directory / "operator.json")

    rotate = stack.run("rotate", "--state", stack.state_directory)
    assert (rotate.wait(), "north, south" in rotate.output) == (0, True)
    wait_until(lambda: OperatorClient(stack.state_directory).rotate() == ["south"])
    assert "earlier authority" in capture_rpc_error(enrol_site, stack, "late", token).details()
    with channels.open_channel(stack.address, old_operator) as channel:
        denial = capture_rpc_error(OperatorStub(channel).Status, pb.Nothing())
        assert denial.code() == grpc.StatusCode.PERMISSION_DENIED

    server.kill()
    stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 2)
    south.start()
    wait_until(
        lambda: (
            not any(
                load_credentials(stack, n).is_trusted(old.parsed_certificate)
                for n in ("north", "south")
            )
        )
    )
    assert load_credentials(stack, "north").key == old.key
    stack.wait_for_status(
        lambda status: all(site["connected"] for site in status["sites"].values())
    )
    OperatorClient(stack.state_directory).retrain()
    assert stack.wait_for_status(
        lambda status: status["models_published"] + status["models_withheld"] == 2
    )
    assert north.process.is_alive()
    stale = Credentials(load_credentials(stack, "north").authority, old.certificate, old.key)
    with channels.open_channel(stack.address, stale) as channel:
        call = FederationStub(channel).Enrol
        assert capture_rpc_error(call, pb.Enrolment()).code() == grpc.StatusCode.UNAVAILABLE


def test_site_rejoins_with_token_after_forced_rotation(stack):
    stack.start_server("--clients", 2)
    key = enrol_site(stack, "north").key
    assert "No rotation" in get_error_line(
        stack.run("rotate", "--finish", "--state", stack.state_directory)
    )
    OperatorClient(stack.state_directory).rotate()
    assert OperatorClient(stack.state_directory).rotate(finish=True) == ["north"]
    stack.start_client("north", *stack.issue_token_arguments()).wait_for_output("Connected")
    assert load_credentials(stack, "north").key == key


def test_watching_sites_count_as_joined_but_not_for_quorum(stack, connect_fake_site):
    server = stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 1, "--clients", 3)
    connect_fake_site("trainer")
    with connect_watcher(stack, "one"):
        stack.wait_for_status(lambda status: "2 of 3 have joined" in status["waiting_for"])
        with connect_watcher(stack, "two"):
            assert stack.wait_for_status(lambda status: status["model"])["quorum"] == 1
    server.kill()
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 1, "--clients", 3)
    assert stack.get_status()["quorum"] == 1


@pytest.mark.parametrize("options", [("--settle", 0), ("--settle", 0.2, "--quorum", 2)])
def test_first_run_starts_with_quorum_after_settle_time(stack, connect_fake_site, options):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 1, "--clients", 4, *options)
    connect_fake_site("a")
    assert not stack.wait_for_status(lambda status: "1 of 2 have joined" in status["waiting_for"])[
        "run"
    ]
    connect_fake_site("b")
    assert stack.wait_for_status(lambda status: status["model"])


def test_revoked_site_rejoins_with_new_key_and_keeps_model(stack):
    stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 1)
    site = stack.start_client("north")
    wait_until(lambda: read_model_number(stack.directory / "north"))
    old = load_credentials(stack, "north")
    OperatorClient(stack.state_directory).revoke("north")
    assert "`fedids token`" in get_error_line(site)
    stack.start_client("north", *stack.issue_token_arguments()).wait_for_output("Connected")
    assert load_credentials(stack, "north").key != old.key
    assert read_model_number(stack.directory / "north") == 1
    with channels.open_channel(stack.address, old) as channel:
        call = FederationStub(channel).Work(iter([]))
        assert "revoked" in capture_rpc_error(next, call).details()


@pytest.mark.parametrize("script", [None, "DELETE FROM sites", "DROP TABLE sites"])
def test_emptied_member_database_stops_server(stack, script):
    server = stack.start_server()
    enrol_site(stack, "north")
    server.kill()
    path = stack.state_directory / "members.sqlite"
    if script:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(script)
    else:
        path.write_bytes(b"")
    error = get_error_line(
        stack.run("server", "--state", stack.state_directory, "--listen", stack.address)
    )
    assert "members.sqlite" in error
    assert "restore it" in error


def test_two_runs_cannot_share_output_directory(stack):
    out = stack.directory / "results/new"
    server = stack.start_server("--out", out)
    for command in (
        ["train"],
        ["server", "--state", stack.directory / "other", "--listen", "127.0.0.1:0"],
    ):
        assert "run is writing to" in get_error_line(
            stack.run(*command, "--out", out, "--overwrite")
        )
    server.send_signal(signal.SIGTERM)
    server.wait()
    assert not out.parent.exists()


def test_revoked_site_keeps_detecting_and_rejoins_with_history(stack):
    live = stack.directory / "conn.log"

    def detect_scan(device, site):
        header, rows = format_zeek_log(
            make_flows(60, 2323, peer=get_host_address, device=device), stack.directory
        )
        with live.open("ab") as log:
            log.writelines([header, *rows])
        match = wait_until(lambda: re.search(rf'^{{.*"{device}".*}}$', site.output, re.MULTILINE))
        return json.loads(match[0])["fedids"]["model_version"]

    stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 1)
    site = stack.start_client("north", "--watch", live)
    site.wait_for_output("Detecting with model 1")
    OperatorClient(stack.state_directory).revoke("north")
    site.wait_for_output("goes on detecting")
    assert detect_scan("10.0.0.1", site) == 1
    site.send_signal(signal.SIGTERM)
    site.wait()

    site = stack.start_client("north", "--watch", live)  # still revoked
    site.wait_for_output("goes on detecting")
    assert detect_scan("10.0.0.2", site) == 1
    site.send_signal(signal.SIGTERM)
    site.wait()

    site = stack.start_client("north", "--watch", live, *stack.issue_token_arguments())
    site.wait_for_output("Connected")
    with contextlib.closing(sqlite3.connect(stack.directory / "north/sensor.sqlite")) as database:
        history = "".join(database.iterdump())
    assert "10.0.0.1" in history
    assert "10.0.0.2" in history
