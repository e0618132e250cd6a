"""The connection to a Dask scheduler, and the check that its workers run the same code."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError

log = logging.getLogger(__name__)
CONNECT_TIMEOUT, WORKER_TIMEOUT = 10, 60  # in seconds
_WORKER_PACKAGES = "flows", "common", "client", "server", "local", "study"


class ClusterError(FedidsError):
    """The cluster cannot run tasks, so no other run would succeed on it either."""


@contextmanager
def connect_to_dask(address: str | None) -> Iterator[Any]:
    """Yield a Dask client of the scheduler at `address`, once it has a worker."""
    if not address:
        raise FedidsError("--transport dask needs a scheduler", "pass --scheduler tcp://HOST:8786.")
    try:
        from distributed import Client
    except ImportError:
        raise FedidsError("--scheduler requires Dask; install fedids[dask].") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        cause = f"No Dask scheduler responds at {address}"
        raise FedidsError(cause, "pass --scheduler tcp://HOST:8786.") from error
    with client:
        try:
            list_worker_threads(client)
            yield client
        except Exception as error:  # a closed client raises errors of several types
            if client.status == "running":
                raise
            raise ClusterError(f"Lost the connection to the Dask scheduler {address}.") from error


def list_worker_threads(client: Any) -> list[str]:
    """Return a worker address for each thread in `client`'s cluster, after checking the workers."""
    address, expected = client.scheduler.address, get_build_id()
    if not client.nthreads():
        log.info("Waiting up to %d s for a Dask worker.", WORKER_TIMEOUT)
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
    except TimeoutError:
        raise ClusterError(f"The scheduler at {address} has no workers; start one.") from None
    for worker, actual in client.run(get_build_id, on_error="return").items():
        if actual != expected and not isinstance(actual, OSError):  # which means that it has died
            found = f"fedids {actual}" if isinstance(actual, str) else "an older fedids or none"
            cause = f"The Dask worker {worker} has {found}, and this process has {expected}"
            raise ClusterError(cause, "install the same fedids on every worker, and restart it.")
    # Each worker's first thread comes first, so that a few sites are spread over all workers.
    threads = [(i, worker) for worker, count in client.nthreads().items() for i in range(count)]
    return [worker for _, worker in sorted(threads)]


@cache
def get_build_id() -> str:
    """Return the version and a source checksum, since a checkout's edits keep the version."""
    roots = (Path(str(files(f"fedids_{name}"))) for name in _WORKER_PACKAGES)
    source = b"".join(path.read_bytes() for root in roots for path in sorted(root.rglob("*.py")))
    return f"{version('fedids')}+{hashlib.sha256(source).hexdigest()[:8]}"
