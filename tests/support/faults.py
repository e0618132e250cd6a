"""Fault injection: a federation whose processes are killed, suspended and disconnected."""

import asyncio
import random
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from fedids_client.dataset import FlowSource
from fedids_client.site import Site
from fedids_common.training.compute import ComputeConfig
from fedids_flows.reading import stream_flows
from fedids_local.transports.inprocess import InProcessTransport
from fedids_server.checkpoint import Checkpoint, CheckpointStore
from fedids_server.dispatch import TaskDispatcher
from fedids_server.run.run import TrainingRun
from support.stack import FedidsProcess, Stack, TcpRelay, wait_until

FAULTS = "kill server", "kill site", "freeze server", "freeze site", "disconnect"
SITES = "north", "south", "west"
# The run never finishes, and it waits for disconnected sites instead of dropping them.
_SERVER_OPTIONS = (
    *("--rounds", 10**6, "--set", "decay=0", "--set", "epochs=1", "--set", "round_rows=200"),
    *("--clients", len(SITES), "--fraction", 0.7, "--grace", "10m", "--deadline", "10m"),
)


def parse_finished_rounds(server: FedidsProcess) -> list[int]:
    return [int(number) for number in re.findall(r"Round (\d+)/", server.output)]


def run_with_faults(
    directory: Path, faults: Sequence[str], strategy: str, rng: random.Random, *options: str
) -> int:
    """Inject `faults`, up to three at a time, and return the number of finished rounds.

    The final checkpoint must equal that of a fault-free run of the same length.
    """
    with Stack(directory) as stack, TcpRelay(stack.address) as relay:
        server = stack.start_server(*_SERVER_OPTIONS, "--strategy", strategy, *options)
        client_options = "--server", relay.address, "--engine", "plain"
        clients = [stack.start_client(name, *client_options) for name in SITES]
        pending = list(faults)
        while pending:
            _wait_for_rounds(server, 1)
            for _ in range(min(rng.randint(1, 3), len(pending))):
                time.sleep(rng.uniform(0, 0.1))
                action, _, role = pending.pop(0).partition(" ")
                target = server if role == "server" else rng.choice(clients)
                if action == "kill":
                    target.kill()
                    target.start()
                elif action == "freeze":
                    target.send_signal(signal.SIGSTOP)
                    time.sleep(rng.uniform(0, 0.5))
                    target.send_signal(signal.SIGCONT)
                else:
                    relay.drop_connections()
        _wait_for_rounds(server, 6)
        assert all(command.process.is_alive() for command in stack.processes), "a process exited"
    rounds = parse_finished_rounds(server)
    assert rounds == sorted(set(rounds)), "a finished round was repeated"
    assert not any("Traceback" in command.output for command in stack.processes)
    checkpoint = CheckpointStore(stack.state_directory).load()
    assert checkpoint
    assert checkpoint.progress.round >= rounds[-1], "the last round was not saved"
    expected = asyncio.run(_run_without_faults(stack, checkpoint))
    assert checkpoint.to_bytes() == expected.to_bytes(), "the weights differ"
    return checkpoint.progress.round


def _wait_for_rounds(server: FedidsProcess, round_count: int) -> None:
    target = len(parse_finished_rounds(server)) + round_count
    wait_until(lambda: len(parse_finished_rounds(server)) >= target, f"{round_count} more rounds")


async def _run_without_faults(stack: Stack, reference: Checkpoint) -> Checkpoint:
    """Repeat the rounds of `reference` in this process. The result has the same header."""

    def make_site(name: str) -> Site:
        flow_source = FlowSource(lambda: stream_flows([stack.get_data_path(name)]))
        return Site(name, flow_source, compute=ComputeConfig(engine="plain"))

    plan = reference.progress.requested.with_overrides(rounds=reference.progress.round)
    dispatcher = TaskDispatcher(InProcessTransport(map(make_site, SITES)))
    run = await TrainingRun.start(dispatcher, plan, None)
    await run.train(lambda *_: None, evaluate_every=10**6)
    state = run.state
    fitted = {name: state.fitted[name] for name in reference.fitted}
    return Checkpoint(reference.progress, fitted, state.model, state.buffers, state.smoothed)
