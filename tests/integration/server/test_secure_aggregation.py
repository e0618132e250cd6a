"""Secure aggregation between real processes."""

import signal
from functools import partial

from support.masking import kill_after_each_new_step
from support.sites import SHORT_RUN_OPTIONS, get_error_line, read_model_number, read_weights
from support.stack import Stack, wait_until

NAMES = "east", "north", "south", "west"


def test_crash_after_any_step_gives_same_model(tmp_path):
    (log_path := tmp_path / "notes").touch()
    for directory, prepare in (
        ("reference", None),
        ("killed", partial(kill_after_each_new_step, log_path)),
    ):
        with Stack(tmp_path / directory) as stack:
            server = stack.start_server(
                *SHORT_RUN_OPTIONS, "--secure", "--clients", 4, "--once", prepare=prepare
            )
            sites = [stack.start_client(name, "--require-secure") for name in NAMES]
            while server.wait():
                assert server.process.exitcode == -signal.SIGKILL, server.output
                server.start()
            assert [read_model_number(stack.directory / name) for name in NAMES] == [1] * 4
            assert not any("Declined" in site.output for site in sites)
    assert len(log_path.read_text().splitlines()) >= 8
    assert read_weights(tmp_path / "killed/server") == read_weights(tmp_path / "reference/server")


def test_secure_run_waits_for_third_site(stack):
    stack.start_server(*SHORT_RUN_OPTIONS, "--secure")
    for name in NAMES[:2]:
        stack.start_client(name)
    stack.wait_for_status(lambda status: "2 of 3 sites" in status["waiting_for"])
    stack.start_client(NAMES[2])
    wait_until(lambda: read_model_number(stack.directory / NAMES[2]))
    assert not any(site["labels"] for site in stack.get_status()["sites"].values())
    stack.run("retrain", "--state", stack.state_directory).wait()
    stack.wait_for_status(lambda status: status["model"] + status["models_withheld"] == 2)


def test_secure_only_site_skips_plain_run_but_gets_model(stack):
    stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 2)
    strict = stack.start_client("north", "--require-secure")
    stack.start_client("south")
    wait_until(lambda: read_model_number(stack.directory / "north"))
    assert stack.get_status()["last_round"]["completed"] == ["south"]
    sites = stack.get_status()["sites"]
    assert (sites["north"]["labels"], set(sites["south"]["labels"])) == (
        {},
        {"benign", "malicious"},
    )
    assert "only in masked sums" in strict.output


def test_secure_server_rejects_two_clients(stack):
    command = stack.run(
        "server",
        "--state",
        stack.state_directory,
        "--listen",
        stack.address,
        "--secure",
        "--clients",
        2,
    )
    assert "at least 3 sites" in get_error_line(command)
