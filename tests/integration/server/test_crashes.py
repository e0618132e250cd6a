"""SIGKILL, full disks and corrupt files, with real servers and clients."""

import errno
import random
import shutil
import signal
import subprocess
from functools import partial

import pytest

from fedids_common.strategies import STRATEGIES
from fedids_server.checkpoint import CheckpointStore
from support.faults import FAULTS, SITES, parse_finished_rounds, run_with_faults
from support.fleet import make_minimal_reply
from support.sites import (
    MINIMAL_PRESET_OPTIONS,
    SHORT_RUN_OPTIONS,
    get_error_line,
    kill_at_each_new_write,
    patch_module_attribute,
    read_weights,
)
from support.stack import Stack, find_free_port, wait_until


def test_random_faults_lose_no_round_and_change_no_weight(tmp_path):
    rng = random.Random(1)
    faults = rng.sample(FAULTS * 3, 15)
    assert run_with_faults(tmp_path, faults, "scaffold", rng) > 5


@pytest.mark.parametrize("strategy", sorted(STRATEGIES.keys() - {"scaffold"}))
def test_every_strategy_resumes_with_identical_weights(tmp_path, strategy):
    assert run_with_faults(tmp_path, ["kill server"], strategy, random.Random(1)) > 5


def test_buffered_run_survives_server_kill_while_a_site_is_late(stack):
    options = "--set", "buffer_size=2", "--set", "epochs=1", "--set", "decay=0", "--clients", 3
    server = stack.start_server(
        *options, "--rounds", 10**6, "--strategy", "scaffold", "--grace", "10m"
    )
    slow, *_ = (stack.start_client(name, "--engine", "plain") for name in SITES)
    store = CheckpointStore(stack.state_directory)

    def wait_for_rounds(round_count):
        target = len(parse_finished_rounds(server)) + round_count
        wait_until(lambda: len(parse_finished_rounds(server)) >= target)

    wait_for_rounds(3)
    slow.send_signal(signal.SIGSTOP)
    wait_for_rounds(5)
    server.kill()
    killed_after = store.load().progress.round
    server.start()
    wait_for_rounds(5)
    slow.send_signal(signal.SIGCONT)
    wait_until(
        lambda: any(r.round > killed_after and "north" in r.staleness for r in store.read_history())
    )
    server.kill()
    history, rounds = store.read_history(), parse_finished_rounds(server)
    assert [record.round for record in history] == list(range(1, len(history) + 1))
    assert rounds == sorted(set(rounds))
    assert max(record.staleness.get("north", 0) for record in history[killed_after:]) >= 4
    assert store.load().progress.exclusions == {}
    assert not any("Traceback" in command.output for command in stack.processes)


def test_crash_at_any_write_gives_same_single_model(stack, tmp_path):
    arguments = *SHORT_RUN_OPTIONS, "--clients", 1, "--once"
    with Stack(tmp_path / "reference") as reference:
        server = reference.start_server(*arguments)
        reference.start_client("north")
        assert server.wait() == 0

    (log_path := tmp_path / "events").touch()
    options = "--state", stack.state_directory, "--listen", stack.address
    server = stack.run(
        "server", *options, *arguments, prepare=partial(kill_at_each_new_write, log_path)
    )
    site, shorten_backoff = (
        None,
        partial(patch_module_attribute, "fedids_client.connection", "MAX_PAUSE_SECONDS", 0.1),
    )
    while True:
        if not site and "after join.token" in log_path.read_text():
            site = stack.start_client("north", prepare=shorten_backoff)
        if server.wait() != -signal.SIGKILL:
            break
        server.start()
    assert server.wait() == 0
    events = set(log_path.read_text().splitlines())
    assert {"before authority.json", "after 1.fedids", "after checkpoint-a.fedids again"} < events
    assert sorted(path.name for path in (stack.state_directory / "models").iterdir()) == [
        "1.evidence",
        "1.fedids",
        "1.json",
    ]
    assert (
        read_weights(stack.state_directory)
        == read_weights(tmp_path / "north")
        == read_weights(reference.state_directory)
    )
    assert not list(stack.state_directory.glob(".*.draft"))


def pause_after_rounds(rounds, stack, connect_fake_site):
    server = stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 9)
    site = connect_fake_site("north", manual=True)
    for _ in range(rounds):
        site.send(make_minimal_reply(site.wait_for_train_task()))
    return server, site, site.wait_for_train_task()


@pytest.fixture
def small_disk(stack):
    stack.state_directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", stack.state_directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield
    subprocess.run(["umount", "--lazy", stack.state_directory], check=True)


def test_full_disk_is_reported_and_last_round_is_kept(stack, connect_fake_site, small_disk):
    server, site, third = pause_after_rounds(2, stack, connect_fake_site)
    with pytest.raises(OSError, match=str(errno.ENOSPC)):
        (stack.state_directory / "filler").write_bytes(bytes(2**21))
    site.send(make_minimal_reply(third))
    assert str(stack.state_directory) in get_error_line(server)
    assert "No space left on device" in get_error_line(server)
    (stack.state_directory / "filler").unlink()
    assert (
        "Resuming after round 2 of 9"
        in stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 9).output
    )


def test_corrupt_checkpoint_falls_back_only_while_one_is_valid(stack, connect_fake_site):
    pause_after_rounds(3, stack, connect_fake_site)[0].kill()
    older, newer = sorted(stack.state_directory.glob("checkpoint-*"))
    content = bytearray(newer.read_bytes())
    content[len(content) // 2] ^= 1
    newer.write_bytes(content)
    server = stack.start_server(*MINIMAL_PRESET_OPTIONS, "--rounds", 9)
    assert f"{newer} is damaged; using round 2 instead." in server.output
    server.kill()

    older.write_bytes(older.read_bytes()[:100])
    restarted = stack.run(
        "server", "--state", stack.state_directory, *MINIMAL_PRESET_OPTIONS, "--rounds", 9
    )
    assert "damaged and there is no other checkpoint" in get_error_line(restarted)
    assert newer.read_bytes() == content


def test_changed_settings_do_not_resume_stored_run(stack, connect_fake_site):
    pause_after_rounds(1, stack, connect_fake_site)[0].kill()
    old = CheckpointStore(stack.state_directory).load().progress.run
    changed = *MINIMAL_PRESET_OPTIONS, "--rounds", 9, "--seed", 7
    assert "other settings (seed)" in get_error_line(
        stack.run("server", "--state", stack.state_directory, *changed)
    )
    server = stack.start_server(*changed, "--new-run")
    connect_fake_site("north")
    assert stack.wait_for_status(lambda status: status["model"])["run"] != old
    assert parse_finished_rounds(server) == list(range(1, 10))


def test_second_server_cannot_use_same_directory(stack, tmp_path):
    stack.start_server()
    second = stack.run("server", "--state", stack.state_directory, "--listen", "127.0.0.1:0")
    assert "Another fedids process is using" in get_error_line(second)
    assert stack.get_status()["phase"] == "waiting"


def test_second_server_cannot_use_same_port(stack, tmp_path):
    stack.start_server()
    second = stack.run("server", "--state", tmp_path / "other", "--listen", stack.address)
    assert f"Cannot listen on {stack.address} (address already in use)" in get_error_line(second)
    assert stack.get_status()["phase"] == "waiting"


def test_copied_state_directory_keeps_members_at_new_address(stack, tmp_path):
    server = stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 3)
    sites = [stack.start_client(name) for name in ("north", "south")]
    stack.wait_for_status(
        lambda status: sum(site["connected"] for site in status["sites"].values()) == 2
    )
    for command in (server, *sites):
        command.kill()
    stack.state_directory = shutil.copytree(stack.state_directory, tmp_path / "restored")
    stack.address = f"127.0.0.2:{find_free_port()}"
    server = stack.start_server(*SHORT_RUN_OPTIONS, "--clients", 2, "--once")
    (stack.state_directory / "join.token").unlink()
    for name in ("north", "south"):
        stack.start_client(name)
    assert server.wait() == 0
    assert "Round 2/2: 2 of 2 sites" in server.output


@pytest.mark.parametrize("name", ["authority.json", "members.sqlite"])
def test_missing_or_corrupt_state_file_stops_server(stack, name):
    stack.start_server().kill()
    (stack.state_directory / name).write_text("not what it was" * 20)
    assert name in get_error_line(stack.run("server", "--state", stack.state_directory))
    (stack.state_directory / name).unlink()
    assert f"{name} is missing" in get_error_line(
        stack.run("server", "--state", stack.state_directory)
    )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_server_and_client_exit_cleanly_on_signal(stack, signal_number):
    server = stack.start_server("--rounds", 10**5, "--clients", 1)
    site = stack.start_client("north", "--engine", "plain")
    wait_until(lambda: parse_finished_rounds(server))
    for command in (server, site):
        command.send_signal(signal_number)
        assert command.wait() == 128 + signal_number
