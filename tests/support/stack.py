"""`fedids` commands as real processes that tests can kill, suspend and restart.

The processes are forked from a fork server that has imported torch but never started gRPC, so each
start takes milliseconds.
"""

import contextlib
import ctypes
import multiprocessing
import os
import select
import signal
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from fedids_base.errors import FedidsError
from fedids_common.threads import make_thread_limit_environment
from fedids_common.wire.channels import split_address
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows
from fedids_server.rpc.operator_client import OperatorClient

TIMEOUT_SECONDS = 90  # long enough that only a hang reaches it
_CLONE_NEWNET = 0x40000000
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload(
    [
        "fedids.main",
        "fedids.views.terminal",
        "fedids_server.server",
        "fedids_client.service",
        "fedids_common.training.eager_engine",
        "onnx",
    ]
)


def wait_until[T](
    condition: Callable[[], T],
    description: str = "the condition",
    *,
    timeout: float | None = None,
    interval: float = 0.02,
) -> T:
    """Poll `condition` every `interval` seconds, and return its first truthy result."""
    timeout = timeout or TIMEOUT_SECONDS
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout} s while waiting for {description}.")
        time.sleep(interval)
    return result


def find_free_port() -> int:
    """Find a port below the ephemeral range, so that it stays free while a server restarts."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", 10_000 + int.from_bytes(os.urandom(2)) % 20_000))
            return int(probe.getsockname()[1])


def _run_command(arguments: list[str], log: Path, prepare: Callable[[], object] | None) -> None:
    from fedids.main import main

    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(make_thread_limit_environment(1))
    if prepare:
        prepare()
    sys.argv = ["fedids", *arguments]
    main()


def set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def enter_namespace(name: str) -> None:
    with Path("/run/netns", name).open() as file:
        if ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(f"Cannot enter the network namespace {name}.")


class FedidsProcess:
    """A running `fedids` command. The child process calls `prepare` before the command starts."""

    def __init__(
        self, log: Path, *arguments: object, prepare: Callable[[], object] | None = None
    ) -> None:
        self._log, self._target_arguments = log, ([*map(str, arguments)], log, prepare)
        self.start()

    def start(self) -> None:
        self.process = _FORK_CONTEXT.Process(
            target=_run_command, args=self._target_arguments, daemon=True
        )
        self.process.start()

    @property
    def output(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def wait_for_output(self, text: str) -> None:
        wait_until(lambda: not self.process.is_alive() or text in self.output, repr(text))
        assert text in self.output, self.output

    def send_signal(self, signal_number: int) -> None:
        if self.process.is_alive() and self.process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, signal_number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.join()

    def wait(self) -> int | None:
        wait_until(lambda: not self.process.is_alive(), f"{self._log.stem} to exit")
        assert "Traceback" not in self.output, self.output
        return self.process.exitcode


class Stack:
    """A server and its clients in `directory`, on synthetic traffic. All are killed on exit."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.state_directory = directory, directory / "server"
        self.address = f"127.0.0.1:{find_free_port()}"
        self.processes: list[FedidsProcess] = []
        directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()

    def run(self, *arguments: object, **options: Any) -> FedidsProcess:
        log = self.directory / f"{len(self.processes)}-{arguments[0]}.log"
        self.processes.append(FedidsProcess(log, *arguments, **options))
        return self.processes[-1]

    def start_server(self, *arguments: object, **options: Any) -> FedidsProcess:
        defaults = "server", "--state", self.state_directory, "--listen", self.address
        defaults += () if "--clients" in arguments else ("--settle", 0)
        server = self.run(*defaults, *arguments, **options)
        server.wait_for_output("A site joins with")
        return server

    def start_client(self, name: str, *arguments: object, **options: Any) -> FedidsProcess:
        if not self.get_data_path(name).exists():
            write_flows(generate_flows(1000, sum(name.encode())), self.get_data_path(name))
        defaults = "--name", name, "--token-file", self.state_directory / "join.token"
        defaults += "--state", self.directory / name, "--data", self.get_data_path(name)
        return self.run("client", *defaults, "--server", self.address, *arguments, **options)

    def issue_token_arguments(self) -> tuple[str, Path]:
        """Issue a single-use token, for a client beyond the use limit of the printed token."""
        path = self.directory / f"{len(self.processes)}.token"
        path.write_text(OperatorClient(self.state_directory).issue_token(600, 1))
        return "--token-file", path

    def get_data_path(self, name: str) -> Path:
        return self.directory / f"{name}.parquet"

    def get_status(self) -> dict[str, Any]:
        """Return the server's status, or an empty dict while the server is unreachable."""
        try:
            return OperatorClient(self.state_directory).get_status()
        except FedidsError:
            return {}

    def wait_for_status(self, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        return wait_until(
            lambda: status if (status := self.get_status()) and condition(status) else {}
        )


class TcpRelay(socketserver.ThreadingTCPServer):
    """A TCP proxy to `target`. With `record`, it appends all traffic to `recorded_bytes`."""

    daemon_threads = True

    def __init__(self, target: str, *, record: bool = False) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.address, self.recorded_bytes = f"127.0.0.1:{self.server_address[1]}", bytearray()
        self._target, self._record = split_address(target), record
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        self.drop_connections()

    def drop_connections(self) -> None:
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client: Any, _: object) -> None:
        self._connections.add(client)
        with contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for endpoint in (client, server):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**16):
                (server if source is client else client).sendall(data)
                self.recorded_bytes += data if self._record else b""
        self._connections.discard(client)
