"""A server killed after round 3 of 6 under SCAFFOLD, with two models and a revoked site."""

import json

from support.stored import read_last_round, restart_client

FIXTURE = "v1/federation"
PLAN = "--clients=2", "--rounds=6", "--strategy=scaffold", "--set=hidden=[8]", "--set=smoothing=0.5"
SITE_NAMES = ["north", "south"]


def test_run_resumes_and_ends_on_released_weights(stored, assert_released_scores):
    last_round = read_last_round(stored)
    server = stored.start_server(*PLAN, "--synthetic", "--once", "--out", stored.directory / "out")
    clients = [restart_client(stored, name, "--once") for name in SITE_NAMES]
    assert [process.wait() for process in (server, *clients)] == [0, 0, 0]
    history = json.loads((stored.directory / "out/metrics.json").read_text())["history"]
    assert [(record["round"], record["completed"]) for record in history] == [
        (round_number, SITE_NAMES) for round_number in range(1, 7)
    ]
    assert history[2]["seconds"] == last_round["seconds"], "round 3 was trained again"
    assert_released_scores(stored.directory / "out/model.fedids")


def test_rollback_delivers_stored_models(stored):
    models = {n: (stored.state_directory / f"models/{n}.fedids").read_bytes() for n in (1, 2)}
    stored.start_server(*PLAN, "--synthetic")
    for name in SITE_NAMES:
        restart_client(stored, name)
    stored.wait_for_status(lambda status: status["phase"] == "idle" and status["model"] == 3)
    for model_number, content in models.items():
        assert stored.run("rollback", model_number, "--state", stored.state_directory).wait() == 0
        stored.wait_for_status(
            lambda status, n=model_number: all(s["model"] == n for s in status["sites"].values())
        )
        assert (stored.directory / "north/model.fedids").read_bytes() == content


def test_revoked_site_stays_revoked(stored):
    stored.start_server(*PLAN, "--synthetic")
    revoked = restart_client(stored, "gone")
    assert revoked.wait() != 0
    assert "revoked" in revoked.output
    assert sorted(stored.get_status()["sites"]) == SITE_NAMES
