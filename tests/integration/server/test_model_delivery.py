"""Model delivery, retraining, rollback and pinning, with real clients."""

import json

import polars as pl
import pytest

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_flows
from fedids_server.rpc.operator_client import OperatorClient
from support.sites import (
    MINIMAL_PRESET_OPTIONS,
    SHORT_RUN_OPTIONS,
    get_error_line,
    read_model_number,
    wait_for_idle,
)
from support.stack import wait_until


def test_unsampled_and_late_sites_receive_model(stack, tmp_path):
    server = stack.start_server(
        *SHORT_RUN_OPTIONS, "--clients", 3, "--fraction", 0.1, "--out", tmp_path / "out"
    )
    names = ["north", "south", "west"]
    for name in names:
        stack.start_client(name)
    wait_for_idle(stack, 1)
    assert server.output.count("1 of 1 sites") == 2  # so one site at least was never sampled
    stack.start_client("late", *stack.issue_token_arguments())
    stack.wait_for_status(
        lambda status: [site["model"] for site in status["sites"].values()] == [1] * 4
    )
    directories = [*names, "late", "out", "server"]
    assert len({(tmp_path / name / "model.fedids").read_bytes() for name in directories}) == 1


def test_late_site_trains_with_existing_scaler(stack):
    server = stack.start_server("--rounds", 10**5, "--clients", 1, "--set", "epochs=1")
    stack.start_client("north", "--engine", "plain")
    run = stack.wait_for_status(lambda status: status["round"])["run"]
    stack.start_client("late", "--engine", "plain", *stack.issue_token_arguments())
    server.wait_for_output("2 of 2 sites")
    assert (stack.get_status()["run"], stack.get_status()["refused"]) == (run, {})


def test_corrupt_site_model_is_replaced_with_once(stack, tmp_path):
    for _ in range(2):
        server = stack.start_server(*SHORT_RUN_OPTIONS, "--once")
        assert (stack.start_client("north", "--once").wait(), server.wait()) == (0, 0)
        assert read_model_number(tmp_path / "north") == 1
        (tmp_path / "north/model.fedids").write_bytes(b"damaged")
    (tmp_path / "north/model.fedids").write_bytes(
        (stack.state_directory / "model.fedids").read_bytes()
    )
    server = stack.start_server(*SHORT_RUN_OPTIONS, "--once")
    assert (stack.start_client("north", "--once").wait(), server.wait()) == (0, 0)


def test_retrain_every_starts_new_runs(stack, connect_fake_site):
    stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 1, "--retrain-every", "0.2s")
    connect_fake_site("north")
    stack.wait_for_status(lambda status: status["model"] >= 3)
    runs = {
        json.loads((stack.state_directory / f"models/{n}.json").read_text())["run"]
        for n in (1, 2, 3)
    }
    assert len(runs) == 3


def test_rollback_and_pinning_survive_restart(stack, tmp_path):
    arguments = *SHORT_RUN_OPTIONS, "--clients", 2
    server = stack.start_server(*arguments)
    stack.start_client("north"), stack.start_client("pinned", "--pin", 1)
    wait_for_idle(stack, 1)
    assert "no such model" in get_error_line(
        stack.run("rollback", "--state", stack.state_directory)
    )
    assert stack.run("retrain", "--state", stack.state_directory).wait() == 0
    wait_for_idle(stack, 2)
    wait_until(lambda: read_model_number(tmp_path / "north") == 2)
    stack.start_client("late-pinned", "--pin", 1, *stack.issue_token_arguments())
    stack.start_client("ahead", "--pin", 9, *stack.issue_token_arguments())
    wait_until(lambda: read_model_number(tmp_path / "late-pinned"))
    assert (
        read_model_number(tmp_path / "pinned") == read_model_number(tmp_path / "late-pinned") == 1
    )
    stack.wait_for_status(
        lambda status: "pinned to model 9" in status["sites"].get("ahead", {}).get("problem", "")
    )

    assert stack.run("rollback", "--state", stack.state_directory).wait() == 0
    wait_until(lambda: read_model_number(tmp_path / "north") == 1)
    server.kill()
    for newest in sorted(stack.state_directory.glob("checkpoint-*"))[:1]:
        newest.write_bytes(b"damaged")  # must not make the server finish its run a second time
    stack.start_server(*arguments)
    wait_for_idle(stack, 1)
    assert OperatorClient(stack.state_directory).rollback(2) == 2
    wait_until(lambda: read_model_number(tmp_path / "north") == 2)


@pytest.mark.parametrize("evidence", ["validation sets", "a test file"])
def test_worse_model_stays_unpublished(stack, tmp_path, evidence):
    arguments = ["--rounds", 3, "--settle", 0]
    if evidence == "a test file":
        write_flows(generate_flows(500, 99), tmp_path / "test.parquet")
        arguments += ["--test", tmp_path / "test.parquet"]
    server = stack.start_server(*arguments)
    stack.start_client("north")
    wait_for_idle(stack, 1)
    if evidence == "a test file":  # the site's new labels are wrong
        label = pl.col("label").replace({"benign": "malicious", "malicious": "benign"})
        write_flows(
            read_flows([stack.get_data_path("north")]).with_columns(label),
            stack.get_data_path("north"),
        )
        OperatorClient(stack.state_directory).retrain()
    else:  # the operator's new settings are wrong
        server.kill()
        arguments += ["--set", "learning_rate=1e-9"]
        server = stack.start_server(*arguments)
    server.wait_for_output("clearly worse than model 1")
    run = wait_for_idle(stack, 1)["run"]
    server.kill()
    stack.start_server(*arguments)
    assert wait_for_idle(stack, 1)["run"] == run
    assert [path.name for path in stack.state_directory.glob("models/*.fedids")] == ["1.fedids"]
    wait_until(lambda: read_model_number(tmp_path / "north") == 1)


def test_out_replaces_foreign_model_only_with_overwrite(stack, connect_fake_site, tmp_path):
    (existing := tmp_path / "model.fedids").write_text("a week of training")
    arguments = *MINIMAL_PRESET_OPTIONS, "--rounds", 1, "--out", tmp_path, "--once"
    rejected = stack.run("server", "--state", stack.state_directory, *arguments)
    assert "exists already" in get_error_line(rejected)
    assert existing.read_text() == "a week of training"
    server = stack.start_server(*arguments, "--overwrite")
    connect_fake_site("north")
    assert (server.wait(), read_model_number(tmp_path)) == (0, 1)
    assert stack.start_server(*arguments, "--grace", 0).wait() == 0  # it may replace its own copy
