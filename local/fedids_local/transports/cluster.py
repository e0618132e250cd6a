"""The Dask transport, which keeps one shard of the sites on each worker thread."""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from operator import methodcaller
from typing import Any

from threadpoolctl import threadpool_limits

from fedids_client.site import Site
from fedids_common.plan import Plan
from fedids_common.planning.plugin_settings import get_plan_plugins
from fedids_common.plugins import deserialize_plugins, serialize_plugins
from fedids_common.training.compute import ComputeConfig
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.dask_client import ClusterError, list_worker_threads
from fedids_local.transports.inprocess import InProcessTransport, make_sites, run_federation
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.run.run import RunOutput
from fedids_server.status import RoundRecord

log = logging.getLogger(__name__)
BATCH_SECONDS = 0.5  # amortizes Dask's overhead, and bounds how long a reply waits for others
MAX_BATCH_SIZE = 1000
MAX_ATTEMPTS = 4
POLL_SECONDS = 2


@dataclass
class _Shard:
    """All that a worker needs to create some sites, in their state after the last batch."""

    dataset: FederatedDataset
    compute: ComputeConfig
    plugins: bytes
    states: dict[str, bytes]  # each site's pickled `state`

    def __reduce__(self) -> tuple[Any, ...]:  # omits `_sites` when Dask spills the shard to disk
        return _Shard, (self.dataset, self.compute, self.plugins, self.states)

    @cached_property
    def _sites(self) -> dict[str, Site]:
        threadpool_limits(1, "blas")  # as in process, since the thread count changes the rounding
        try:
            deserialize_plugins(self.plugins)
        except ImportError as error:
            cause = f"A Dask worker cannot load a plug-in ({error})"
            raise ClusterError(cause, "install its module on every worker.") from None
        sites = {site.name: site for site in make_sites(self.dataset, self.compute)}
        for name, state in self.states.items():
            sites[name].state = pickle.loads(state)
        return sites

    def handle_batch(self, tasks: bytes) -> bytes:
        """Handle `tasks` in order for `BATCH_SECONDS`, and return the replies and new states."""
        sites, deadline = self._sites, time.monotonic() + BATCH_SECONDS
        replies, states = [], {}
        for name, task in pickle.loads(tasks):
            replies.append(sites[name].handle(task))
            if (state := pickle.dumps(sites[name].state)) != self.states[name]:
                self.states[name] = states[name] = state
            if time.monotonic() > deadline:
                break
        return pickle.dumps((replies, states))  # otherwise Dask would inspect each item


class _RemoteShard:
    """The task queue of `shard`, which moves to another worker if its own is lost."""

    def __init__(self, client: Any, index: int, worker: str, shard: _Shard) -> None:
        self._client, self._index, self._worker, self.shard = client, index, worker, shard
        self._shard_future = None
        self._queue: deque[tuple[str, pb.Task, asyncio.Future[pb.Reply]]] = deque()
        self._consumer: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1, "shard")  # for the client's blocking calls

    async def send_task(self, name: str, task: pb.Task) -> pb.Reply:
        self._queue.append((name, task, future := asyncio.Future[pb.Reply]()))
        if not self._consumer or self._consumer.done():
            self._consumer = asyncio.create_task(self._consume_queue())
        return await future

    async def _consume_queue(self) -> None:
        while self._queue:
            tasks = pickle.dumps([entry[:2] for entry in islice(self._queue, MAX_BATCH_SIZE)])
            try:
                replies = await asyncio.wrap_future(self._executor.submit(self._run_batch, tasks))
            except Exception as error:  # raised from `send_task`, as it is in process
                while self._queue:
                    with suppress(asyncio.InvalidStateError):
                        self._queue.popleft()[2].set_exception(error)
                return
            for reply in replies:
                with suppress(asyncio.InvalidStateError):  # its sender was cancelled
                    self._queue.popleft()[2].set_result(reply)

    def _run_batch(self, tasks: bytes) -> list[pb.Reply]:
        from distributed import KilledWorker

        for attempt in range(MAX_ATTEMPTS):
            # Dask raises KeyError if the worker is already gone.
            with suppress(CancelledError, KilledWorker, OSError, KeyError):
                if attempt:
                    workers = list_worker_threads(self._client)
                    log.warning("Lost the Dask worker %s, so its sites move.", self._worker)
                    self._worker, self._shard_future = workers[self._index % len(workers)], None
                replies, states = pickle.loads(self._submit_batch(tasks))
                self.shard.states |= states
                return list(replies)
        cause = f"The connection to a Dask worker was lost {MAX_ATTEMPTS} times in one batch"
        raise ClusterError(cause, "see the logs of the scheduler and the workers.")

    def _submit_batch(self, tasks: bytes) -> bytes:
        client, workers = self._client, [self._worker]
        self._shard_future = self._shard_future or client.scatter(self.shard, workers, hash=False)
        handle_batch = methodcaller("handle_batch", tasks)  # the scheduler needs no fedids for it
        future = client.submit(handle_batch, self._shard_future, workers=workers, pure=False)
        while True:
            with suppress(TimeoutError):
                return bytes(future.result(POLL_SECONDS))
            if self._worker not in client.nthreads():  # a retired worker's tasks wait forever
                raise CancelledError


class DaskTransport(InProcessTransport):
    """A transport that runs `dataset`'s sites on the workers of the Dask `client`."""

    def __init__(
        self, client: Any, plan: Plan, dataset: FederatedDataset, compute: ComputeConfig
    ) -> None:
        super().__init__(make_sites(dataset, ComputeConfig("cpu")), 1)  # for their initial state
        self._client, self._compute = client, compute
        self._dataset = replace(dataset, test=dataset.test.clear(), validation=None, unpoisoned={})
        self._plugins = serialize_plugins(get_plan_plugins(plan))

    async def send_task(self, name: str, task: pb.Task) -> pb.Reply:
        return await self._shards[name].send_task(name, task)

    def get_site(self, name: str) -> Site:
        self.sites[name].state = pickle.loads(self._shards[name].shard.states[name])
        return self.sites[name]

    @cached_property
    def _shards(self) -> dict[str, _RemoteShard]:
        """The shard of each site. They are created after `issue_credentials` changes the states."""
        shards, dataset = dict[str, _RemoteShard](), self._dataset
        workers = list_worker_threads(self._client)[: len(self.sites)]
        for index, worker in enumerate(workers):
            sites = dict(islice(dataset.sites.items(), index, None, len(workers)))
            conversations = {n: rows for n, rows in dataset.conversations.items() if n in sites}
            states = {name: pickle.dumps(self.sites[name].state) for name in sites}
            subset = replace(dataset, sites=sites, conversations=conversations)
            shard = _Shard(subset, self._compute, self._plugins, states)
            shards |= dict.fromkeys(sites, _RemoteShard(self._client, index, worker, shard))
        return shards


async def run_on_cluster(
    plan: Plan,
    dataset: FederatedDataset,
    client: Any,
    compute: ComputeConfig,
    on_round: Callable[[RoundRecord], None] = lambda _: None,
) -> RunOutput:
    """Train under `plan`, with the sites of `dataset` on the workers of the Dask `client`."""
    transport = DaskTransport(client, plan, dataset, compute)
    try:
        return await run_federation(plan, dataset, transport, on_round)
    except ExceptionGroup as group:  # every site of a failed shard raises the same error
        raise group.exceptions[0] from None
