"""A site that spent an epsilon of 1 on each of two runs, the second of which was interrupted."""

import pytest

FIXTURE = "v1/private"


@pytest.mark.parametrize(("limit", "allowed"), [(2.9, False), (3, True)])
def test_stored_ledger_counts_each_run_once(stored, limit, allowed):
    plan = "--clients", 1, "--rounds", 4, "--epsilon", 1, "--set", "hidden=[8]", "--synthetic"
    stored.start_server(*plan)
    stored.start_client("clinic", "--max-epsilon", limit)
    resumed = stored.wait_for_status(lambda status: status["phase"] == "idle")
    assert (resumed["round"], resumed["sites"]["clinic"]["problem"]) == (4, "")

    assert stored.run("retrain", "--state", stored.state_directory).wait() == 0
    status = stored.wait_for_status(
        lambda status: (
            status["sites"]["clinic"]["problem"]
            or (status["phase"] == "idle" and status["run"] != resumed["run"])
        )
    )
    problem = status["sites"]["clinic"]["problem"]
    assert not problem if allowed else "--max-epsilon" in problem
