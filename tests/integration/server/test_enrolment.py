"""Enrolment, authentication and authorization over real TLS."""

import json
import re
import stat
import time
from functools import partial
from urllib.request import ProxyHandler, build_opener

import grpc
import pytest

from fedids_base.errors import FedidsError
from fedids_client import identity
from fedids_client.identity import Identity
from fedids_common.wire import channels
from fedids_common.wire.credentials import Credentials
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub, OperatorStub
from fedids_proto.v1.sharing_pb2 import Ruling
from fedids_server.membership.authority import CertificateAuthority
from fedids_server.rpc.operator_client import OperatorClient
from support.fleet import build_hello, enrol_site
from support.sites import (
    MINIMAL_PRESET_OPTIONS,
    SHORT_RUN_OPTIONS,
    capture_rpc_error,
    get_error_line,
    patch_module_attribute,
    shorten_certificates,
)
from support.stack import TIMEOUT_SECONDS, Stack, TcpRelay, find_free_port, wait_until

DENIED = grpc.StatusCode.PERMISSION_DENIED


def read_first_task(channel, credentials):
    return next(
        FederationStub(channel).Work(iter([build_hello(credentials)]), timeout=TIMEOUT_SECONDS)
    )


def join_federation(stack, name, token, directory=None):
    return Identity(stack.directory / (directory or name), name, token).ensure_credentials(
        stack.address
    )


def test_caller_without_site_certificate_gets_no_task(stack, tmp_path):
    stack.start_server(*MINIMAL_PRESET_OPTIONS)
    token = Credentials.from_token((stack.state_directory / "join.token").read_text())
    forged = CertificateAuthority(tmp_path / "other.json").issue_credentials("site:north")
    options = channels.CLIENT_OPTIONS
    anonymous = grpc.ssl_channel_credentials(token.authority.encode())
    for channel in (
        grpc.insecure_channel(stack.address, options),
        grpc.secure_channel(stack.address, anonymous, options),
        channels.open_channel(
            stack.address, Credentials(token.authority, forged.certificate, forged.key)
        ),
    ):
        with channel:
            assert (
                capture_rpc_error(read_first_task, channel, token).code()
                == grpc.StatusCode.UNAVAILABLE
            )
    for credentials in (token, Credentials.load(stack.state_directory / "operator.json")):
        with channels.open_channel(stack.address, credentials) as channel:
            assert capture_rpc_error(read_first_task, channel, credentials).code() == DENIED
    status = stack.get_status()
    assert (status["sites"], status["bytes_sent"], status["refused"]) == ({}, 0, {"denied": 2})


def test_client_sends_nothing_to_server_of_other_authority(stack, tmp_path):
    stack.start_server()
    with Stack(tmp_path / "impostor") as impostor:
        impostor.start_server()
        with TcpRelay(impostor.address, record=True) as relay:
            site = stack.start_client("north", "--server", relay.address)
            assert "is not the one that issued this site's token" in get_error_line(site)
        assert b"north" not in relay.recorded_bytes
        assert (impostor.get_status()["sites"], impostor.get_status()["refused"]) == ({}, {})


def test_traffic_contains_no_plaintext(stack):
    server = stack.start_server(*SHORT_RUN_OPTIONS, "--once")
    with TcpRelay(stack.address, record=True) as relay:
        stack.start_client("north", "--server", relay.address)
        assert server.wait() == 0
    assert len(relay.recorded_bytes) > (stack.state_directory / "model.fedids").stat().st_size
    assert not re.search(b"north|behaviour|parameters|token:", relay.recorded_bytes)


def test_unreachable_server_is_reported(stack):
    stack.start_server().kill()
    site = stack.start_client("north", "--wait", 0)
    assert f"Cannot reach a server at {stack.address}" in get_error_line(site)
    assert "does not answer" in get_error_line(
        stack.run("status", "--state", stack.state_directory)
    )


def test_truncated_token_is_reported(stack):
    stack.start_server().kill()
    token = stack.state_directory / "join.token"
    token.write_text(token.read_text()[:-40])
    assert "cut short or mistyped" in get_error_line(stack.start_client("north"))


def test_expired_or_used_token_is_rejected(stack):
    stack.start_server()
    operator = OperatorClient(stack.state_directory)
    single, short_lived = operator.issue_token(600, uses=1), operator.issue_token(0.001)
    join_federation(stack, "first", single)
    time.sleep(0.002)
    for token in (single, short_lived):
        assert (
            "expired, been used up"
            in capture_rpc_error(join_federation, stack, "second", token).details()
        )


def test_enrolment_can_be_retried_after_lost_response(stack, tmp_path):
    stack.start_server()
    token = OperatorClient(stack.state_directory).issue_token(600, uses=1)
    site = Identity(tmp_path / "north", None, token)
    key = (tmp_path / "north/new-key.pem").read_text()
    site.ensure_credentials(stack.address)
    (tmp_path / "north/identity.json").unlink()
    (tmp_path / "north/new-key.pem").write_text(key)
    assert Identity(tmp_path / "north", None, token).ensure_credentials(stack.address).key == key


def test_revocation_closes_connection_and_survives_restart(stack):
    server = stack.start_server("--clients", 2)
    token = (stack.state_directory / "join.token").read_text()
    site = stack.start_client("north")
    site.wait_for_output("Connected")
    assert stack.run("revoke", "north", "--state", stack.state_directory).wait() == 0
    assert "north has been revoked" in get_error_line(site)
    assert stack.get_status()["sites"] == {}
    assert "no site called" in get_error_line(
        stack.run("revoke", "north", "--state", stack.state_directory)
    )

    server.kill()
    stack.start_server("--clients", 2)
    assert "north has been revoked" in get_error_line(stack.start_client("north"))
    assert capture_rpc_error(join_federation, stack, "disguised", token).code() == DENIED


def test_revoked_site_does_not_block_round(stack, connect_fake_site):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--clients", 2, "--rounds", 2)
    connect_fake_site("good")
    connect_fake_site("bad", manual=True).wait_for_train_task()
    OperatorClient(stack.state_directory).revoke("bad")
    assert list(stack.wait_for_status(lambda status: status["model"])["sites"]) == ["good"]


def test_certificate_renews_automatically(stack, tmp_path):
    stack.start_server("--clients", 2, prepare=partial(shorten_certificates, 3))
    site = stack.start_client("north")
    site.wait_for_output("Connected")
    first = Credentials.load(tmp_path / "north/identity.json")
    wait_until(lambda: site.output.count("Connected") > 1)
    later = Credentials.load(tmp_path / "north/identity.json")
    assert (
        later.parsed_certificate.not_valid_after_utc >= first.parsed_certificate.not_valid_after_utc
    )
    assert (later.key, later.certificate != first.certificate) == (first.key, True)


def test_enrolment_rejects_taken_or_invalid_name(stack):
    stack.start_server()
    enrol_site(stack, "north")

    token = (stack.state_directory / "join.token").read_text()
    assert (
        "Another site is called"
        in capture_rpc_error(join_federation, stack, "north", token, "thief").details()
    )
    assert (
        "name must be"
        in capture_rpc_error(join_federation, stack, "x\nnorth", token, "thief").details()
    )


def test_site_renews_only_its_own_certificate(stack, tmp_path, monkeypatch):
    stack.start_server()
    enrol_site(stack, "north")
    south = enrol_site(stack, "south")
    renewing = Identity(tmp_path / "south", None, None)
    monkeypatch.setattr(renewing, "get_seconds_until_renewal", lambda: 0)
    assert renewing.ensure_credentials(stack.address).certificate != south.certificate
    renewing.name = "north"
    assert "only its own" in capture_rpc_error(renewing.ensure_credentials, stack.address).details()


def test_operator_calls_reject_sites_and_tokens(stack):
    stack.start_server()
    enrol_site(stack, "north")
    south = enrol_site(stack, "south")
    token = (stack.state_directory / "join.token").read_text()
    calls = {
        "Status": pb.Nothing(),
        "IssueToken": pb.TokenTerms(seconds=60),
        "Revoke": pb.SiteName(name="north"),
        "Rotate": pb.Rotation(),
        "Retrain": pb.Nothing(),
        "RollBack": pb.ModelNumber(),
        "Publish": pb.ModelNumber(),
        "Controllers": Ruling(),
    }
    assert calls.keys() == set(pb.DESCRIPTOR.services_by_name["Operator"].methods_by_name)
    for credentials in (south, Credentials.from_token(token)):
        with channels.open_channel(stack.address, credentials) as channel:
            for name, request in calls.items():
                assert (
                    capture_rpc_error(getattr(OperatorStub(channel), name), request).code()
                    == DENIED
                )


def test_protocol_version_mismatch_is_reported(stack, monkeypatch):
    stack.start_server()
    monkeypatch.setattr(identity, "VERSIONS", pb.Versions(protocol=99, features=1))
    assert "install the same release" in capture_rpc_error(enrol_site, stack, "north").details()


def test_enrolment_rate_limit_applies_per_token(stack):
    stack.start_server(
        prepare=partial(
            patch_module_attribute,
            "fedids_server.membership.members",
            "MAX_ENROLMENTS_PER_MINUTE",
            2,
        )
    )
    enrol_site(stack, "one"), enrol_site(stack, "two")
    assert (
        capture_rpc_error(enrol_site, stack, "three").code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    )
    join_federation(stack, "other", OperatorClient(stack.state_directory).issue_token(60))
    assert stack.get_status()["refused"] == {"rate": 1}


def test_secrets_are_private_and_absent_from_logs_and_metrics(stack, tmp_path):
    port = find_free_port()
    server = stack.start_server(*SHORT_RUN_OPTIONS, "--metrics", port)
    site = stack.start_client("north")
    status = stack.wait_for_status(lambda status: status["sites"].get("north", {}).get("model"))
    scrape = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read()
    output = server.output + site.output + json.dumps(status) + scrape.decode()
    assert not re.search("fedids1\\.|PRIVATE KEY", output)
    files = [path for path in tmp_path.glob("*/*") if path.is_file()]
    secret = [path for path in files if re.search(b"fedids1\\.|PRIVATE KEY", path.read_bytes())]
    assert len(secret) == 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret} == {0o600}


def test_token_command_writes_only_to_terminal_or_private_token_file(stack, tmp_path):
    stack.start_server()
    token, file = (
        partial(stack.run, "token", "--state", stack.state_directory),
        tmp_path / "new.token",
    )
    assert "only to a terminal" in get_error_line(token())
    for _ in range(2):
        assert token("--token-file", file).wait() == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    join_federation(stack, "north", file.read_text())
    file.write_text("notes")
    assert "is not a token" in get_error_line(token("--token-file", file))
    assert file.read_text() == "notes"


def test_invalid_token_lifetime_is_rejected(stack, tmp_path):
    stack.start_server()
    options = "--state", stack.state_directory, "--token-file", tmp_path / "new.token"
    assert "not a length of time" in get_error_line(
        stack.run("token", *options, "--expires", "soon")
    )
    for seconds in (0, -1, float("inf"), float("nan"), 1e12):
        with pytest.raises(FedidsError, match="lifetime must be"):
            OperatorClient(stack.state_directory).issue_token(seconds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--token-expires", "0"], "lifetime must be"),
        (["--token-expires", "inf"], "lifetime must be"),
        (["--deadline", "0"], "not a valid deadline"),
        (["--grace", "-5"], "not a length of time"),
        (["--retrain-every", "inf"], "not a valid retrain_every"),
        (["--clients", "0"], "not a valid clients"),
        (["--clients", "5000"], "not a valid clients"),
        (["--clients", "2", "--quorum", "3"], "--quorum is more than --clients"),
        (["--listen", "127.0.0.1:99999"], "not an address"),
    ],
)
def test_invalid_server_option_is_reported(stack, options, message):
    arguments = "server", "--state", stack.state_directory, "--listen", stack.address
    assert message in get_error_line(stack.run(*arguments, *options))


def test_hello_without_authority_hash_must_renew(stack):
    stack.start_server()
    credentials = enrol_site(stack, "north")
    message = build_hello(credentials)
    message.hello.ClearField("authority_sha256")
    with channels.open_channel(stack.address, credentials) as channel:
        call = FederationStub(channel).Work(iter([message]), timeout=TIMEOUT_SECONDS)
        assert capture_rpc_error(next, call).code() == grpc.StatusCode.UNAUTHENTICATED
