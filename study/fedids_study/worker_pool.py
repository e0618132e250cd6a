"""The pool that runs trials: local processes, threads that share a GPU, or a Dask cluster."""

import os
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

from joblib import Parallel, cpu_count, parallel_config
from threadpoolctl import threadpool_limits

from fedids_base.errors import FedidsError, get_choice
from fedids_common.threads import make_thread_limit_environment
from fedids_common.training.compute import ComputeConfig
from fedids_local.transports.dask_client import connect_to_dask

_JOBS_PER_GPU = 16


@contextmanager
def open_worker_pool(
    task_count: int, jobs: int | None, scheduler: str | None, compute: ComputeConfig, transport: str
) -> Iterator[tuple[Parallel, Any]]:
    """Yield a pool of `jobs` workers, and the Dask client for the sites if `transport` is dask.

    Tasks include their flows, so workers share no files.
    """
    options = {"return_as": "generator_unordered", "batch_size": 1}
    get_choice("study transport", transport, dict.fromkeys(("inprocess", "dask")))
    if transport == "dask":
        with connect_to_dask(scheduler) as client, threadpool_limits(1):
            yield Parallel(jobs or 1, backend="threading", **options), client
    elif scheduler:
        with connect_to_dask(scheduler), parallel_config(backend="dask"):
            yield Parallel(jobs or -1, **options), None
    elif compute.resolve_device() == "cuda":  # threads, so that one CUDA engine batches all runs
        with threadpool_limits(1):
            thread_count = min(task_count, jobs or _JOBS_PER_GPU)
            yield Parallel(thread_count, backend="threading", **options), None
    else:
        os.environ.update(make_thread_limit_environment(1))  # inherited by the workers
        try:
            yield Parallel(min(task_count, jobs or cpu_count()), max_nbytes=None, **options), None
        except BrokenExecutor as error:
            cause = "A worker process was killed, possibly because memory ran out"
            raise FedidsError(cause, "repeat the command with fewer --jobs to resume.") from error
