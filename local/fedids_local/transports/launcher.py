"""Client launchers. This module has no slow imports, so that the fork server starts early."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, Protocol, TypedDict

from fedids_common.threads import make_thread_limit_environment

# Imports are faster with garbage collection disabled.
_SCRIPT = "import gc; gc.disable(); from fedids_local.transports.fork_server import main; main()"
_ENVIRONMENT = {"GRPC_ENABLE_FORK_SUPPORT": "0", "ORT_DISABLE_TELEMETRY": "1"}
CONVERSATIONS_FILE = "conversations.parquet"  # in the directory of a site that has any


class LaunchSpec(TypedDict):
    server: str
    token: str
    directories: dict[str, str]  # by site name; each contains flows.parquet
    compute: dict[str, Any]
    attackers: dict[str, dict[str, Any]]  # the fields of each attacking site's `Attack`
    preload: list[str]  # slow imports that every site needs
    plugins: str  # the output of `serialize_plugins`, in hexadecimal


class Launcher(Protocol):
    def start(self, spec: LaunchSpec) -> None: ...

    def poll_failure(self) -> str | None:
        """Return a message such as `The client site-03 stopped`, or None if all are running."""

    def stop(self) -> None:
        """Stop every client. This is idempotent, and safe without `start`."""


class ProcessLauncher:
    """A launcher whose fork server imports libraries while the caller reads the data.

    The fork server has its own session, so that Ctrl-C reaches only the caller. It kills the
    clients when its standard input closes, which happens even if the caller is killed.
    """

    def __init__(self) -> None:
        self._is_started = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            env=os.environ | make_thread_limit_environment(1) | _ENVIRONMENT,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdout.fileno(), False)

    def start(self, spec: LaunchSpec) -> None:
        self._is_started = True
        with suppress(BrokenPipeError):  # `poll_failure` reports it
            self._stdin.write(json.dumps(spec).encode() + b"\n")

    def poll_failure(self) -> str | None:
        if names := self._stdout.read():
            return f"The client {names.decode().split()[0]} stopped"
        return None if self._process.poll() is None else "The clients stopped"

    def stop(self) -> None:
        if self._stdin.closed:
            return
        self._stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5 if self._is_started else 0)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._stdout.close()
