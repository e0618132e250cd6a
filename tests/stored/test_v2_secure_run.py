"""A secure run killed in round 2 of 4, after the sites revealed their shares of the masked sum."""

import json

from support.stored import read_last_round, restart_client

FIXTURE = "v2/secure"
PLAN = "--clients=3", "--rounds=4", "--secure", "--set=hidden=[8]", "--synthetic"
SITE_NAMES = ["north", "south", "west"]


def test_interrupted_sum_completes_and_run_ends_on_released_weights(stored, assert_released_scores):
    last_round = read_last_round(stored)
    server = stored.start_server(*PLAN, "--once", "--out", stored.directory / "out")
    clients = [restart_client(stored, name, "--require-secure", "--once") for name in SITE_NAMES]
    assert [process.wait() for process in (server, *clients)] == [0, 0, 0, 0]
    history = json.loads((stored.directory / "out/metrics.json").read_text())["history"]
    assert [record["completed"] for record in history] == [SITE_NAMES] * 4
    assert history[0]["seconds"] == last_round["seconds"], "round 1 was trained again"
    assert_released_scores(stored.directory / "out/model.fedids")
