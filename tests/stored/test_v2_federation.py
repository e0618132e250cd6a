"""A server killed after round 3 of 6 under SCAFFOLD, with a controller that `north` shared."""

import json

import fedids
from support.stack import wait_until
from support.stored import parse_alerts, read_last_round, relocate_logs, restart_client

FIXTURE = "v2/federation"
PLAN = "--clients=3", "--rounds=6", "--strategy=scaffold", "--set=hidden=[8]", "--synthetic"
SITE_NAMES = ["north", "south", "west"]
CONTROLLER = "203.0.113.9"


def test_run_resumes_and_ends_on_released_weights(stored, assert_released_scores):
    last_round = read_last_round(stored)
    server = stored.start_server(*PLAN, "--once", "--out", stored.directory / "out")
    clients = [restart_client(stored, name, "--once") for name in SITE_NAMES]
    assert [process.wait() for process in (server, *clients)] == [0, 0, 0, 0]
    history = json.loads((stored.directory / "out/metrics.json").read_text())["history"]
    assert [record["completed"] for record in history] == [SITE_NAMES] * 6
    assert history[2]["seconds"] == last_round["seconds"], "round 3 was trained again"
    assert_released_scores(stored.directory / "out/model.fedids")


def test_stored_controller_reaches_another_site(stored):
    stored.start_server(*PLAN)
    client = restart_client(stored, "south", "--watch", stored.directory / "north.log")
    wait_until(
        lambda: any(
            (alert["fedids"]["signal"], alert["dest_ip"]) == ("confirmed", CONTROLLER)
            for alert in parse_alerts(client)
        )
    )


def test_client_keeps_its_case_and_shared_controller(stored):
    state_directory = stored.directory / "north"
    relocate_logs(state_directory, stored.directory)
    log = (stored.directory / "north.log").rename(stored.directory / "conn.log")
    stored.start_server(*PLAN)
    client = restart_client(stored, "north", "--watch", log, "--share")
    status = stored.wait_for_status(
        lambda status: (status["sites"]["north"]["sensor"] or {}).get("open_cases") is not None
    )
    [case] = fedids.cases(state_directory)
    assert case["state"] == "infected"
    assert fedids.case(state_directory, case["id"])["shared"] == [CONTROLLER]
    assert status["controllers"] == 1
    assert parse_alerts(client) == []
