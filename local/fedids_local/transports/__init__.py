"""Transports between a local server and its sites: in-process, gRPC, Docker and Dask."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedids_base.errors import get_choice
from fedids_local.transports.containers import ContainerLauncher
from fedids_local.transports.launcher import Launcher, ProcessLauncher

TRANSPORTS: dict[str, Callable[[], Launcher | None]] = {
    "grpc": ProcessLauncher,
    "inprocess": lambda: None,
    "docker": ContainerLauncher,
    "dask": lambda: None,
}


@contextmanager
def open_launcher(transport: str) -> Iterator[Launcher | None]:
    """Yield the launcher for `transport`, or None if it needs none, and stop it on exit."""
    launcher = get_choice("transport", transport, TRANSPORTS)()
    try:
        yield launcher
    finally:
        if launcher:
            launcher.stop()
