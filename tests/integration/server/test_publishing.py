"""The acceptance of new models, and the operator's overrides."""

import json

import polars as pl

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_flows
from fedids_server.rpc.operator_client import OperatorClient
from support.sites import get_error_line, read_model_number, wait_for_idle
from support.stack import wait_until

RUN_OPTIONS = "--rounds", 6, "--set", "epochs=2", "--grace", 0, "--settle", 0
FLIPPED_LABEL = pl.col("label").replace({"benign": "malicious", "malicious": "benign"})


def retrain_model(stack):
    """Run again, and return the new model's state and the reason for it."""
    run = stack.wait_for_status(lambda status: status["phase"] == "idle")["run"]
    OperatorClient(stack.state_directory).retrain()
    stack.wait_for_status(lambda status: status["phase"] == "idle" and status["run"] != run)
    listing = stack.run("models", "--state", stack.state_directory, "--json")
    assert listing.wait() == 0
    latest = json.loads(listing.output)[-1]
    return latest["state"], latest["reason"]


def test_sketch_of_absent_site_withholds_model_until_operator_publishes(stack, real_data, tmp_path):
    flows = read_flows([real_data / "iot23/iot23-10k.csv"]).sample(fraction=1, shuffle=True, seed=0)
    is_irc_attack = (pl.col("id.resp_p") == 6667) & (pl.col("label") == "malicious")
    rest = flows.filter(~is_irc_attack)
    write_flows(
        pl.concat([flows.filter(is_irc_attack)[:600], rest[:300]]), stack.get_data_path("only")
    )
    for number, name in enumerate(["north", "south", "west"], 1):
        write_flows(rest[900 * number :][:900], stack.get_data_path(name))
    stack.start_server(*RUN_OPTIONS[:-2], "--clients", 4)
    sites = {name: stack.start_client(name) for name in ("only", "north", "south", "west")}
    wait_for_idle(stack, 1)
    sites["west"].kill()  # it holds nothing that the others lack
    stack.wait_for_status(lambda status: not status["sites"]["west"]["connected"])
    assert retrain_model(stack) == ("current", "")
    sites["only"].kill()
    stack.wait_for_status(lambda status: not status["sites"]["only"]["connected"])
    state, reason = retrain_model(stack)
    assert (state, "clearly worse than model 2" in reason) == ("withheld", True)
    assert reason in stack.get_status()["latest_withheld"]
    assert "was withheld" in get_error_line(
        stack.run("rollback", 3, "--state", stack.state_directory)
    )
    assert read_model_number(tmp_path / "north") == 2
    assert stack.run("models", "--publish", 3, "--state", stack.state_directory).wait() == 0
    wait_until(lambda: read_model_number(tmp_path / "north") == 3)


def test_rollback_holds_until_lifted_or_data_changes(stack):
    server = stack.start_server(*RUN_OPTIONS)
    stack.start_client("north")
    wait_for_idle(stack, 1)
    assert retrain_model(stack) == ("current", "")
    OperatorClient(stack.state_directory).rollback()
    server.kill()
    stack.start_server(*RUN_OPTIONS)
    assert wait_for_idle(stack, 1)["rolled_back"]
    state, reason = retrain_model(stack)
    assert (state, "rollback" in reason) == ("withheld", True)
    assert stack.run("models", "--lift", "--state", stack.state_directory).wait() == 0
    assert retrain_model(stack) == ("current", "")
    assert OperatorClient(stack.state_directory).rollback() == 2
    more = pl.concat(
        [
            read_flows([stack.get_data_path("north")]),
            read_flows([stack.get_data_path("north")])[:50],
        ]
    )
    write_flows(more, stack.get_data_path("north"))
    assert retrain_model(stack) == ("current", "")
    assert not stack.get_status()["rolled_back"]


def test_site_rejects_model_that_is_worse_locally(stack, tmp_path):
    write_flows(generate_flows(1000, 1).with_columns(FLIPPED_LABEL), stack.get_data_path("odd"))
    stack.start_server(*RUN_OPTIONS)
    mislabelled = stack.start_client("odd")
    wait_for_idle(stack, 1)
    wait_until(lambda: read_model_number(tmp_path / "odd") == 1)
    stack.start_client("north"), stack.start_client("south")
    stack.wait_for_status(
        lambda status: sum(site["model"] for site in status["sites"].values()) == 3
    )
    assert retrain_model(stack) == ("current", "")  # one member has no veto
    status = stack.wait_for_status(lambda status: status["sites"]["odd"]["kept"])
    assert "contradict its labels" in status["sites"]["odd"]["set_aside"]
    (
        mislabelled.wait_for_output("contradict its labels"),
        mislabelled.wait_for_output("clearly worse here"),
    )
    command = stack.run("status", "--state", stack.state_directory)
    command.wait_for_output("odd is set aside"), command.wait_for_output("odd keeps its model")
    assert read_model_number(tmp_path / "odd") == 1
    OperatorClient(stack.state_directory).publish(2)
    wait_until(lambda: read_model_number(tmp_path / "odd") == 2)


def test_unusable_first_model_is_withheld(stack, tmp_path):
    flows = generate_flows(3000, 1)
    write_flows(flows.with_columns(pl.col("label").shuffle(0)), stack.get_data_path("north"))
    server = stack.start_server("--rounds", 1, "--once")
    assert stack.start_client("north", "--once").wait() == 0
    assert "of no use" in get_error_line(server)
    assert read_model_number(stack.state_directory) == read_model_number(tmp_path / "north") == 0
