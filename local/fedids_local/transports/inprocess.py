"""The in-process transport, which runs the same rounds as gRPC through function calls."""

import asyncio
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedids_client.dataset import FlowSource
from fedids_client.site import Site
from fedids_common.plan import Plan
from fedids_common.training.compute import ComputeConfig
from fedids_common.training.training_task import MAX_STACKED_SITES
from fedids_local.attacks import UpdatePoisoning
from fedids_local.partitioning import FederatedDataset
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.dispatch import TaskDispatcher
from fedids_server.membership.authority import CertificateAuthority
from fedids_server.run.run import RunOutput, TrainingRun
from fedids_server.status import RoundRecord

MAX_BUFFERED_THREADS = 64


class InProcessTransport:
    """A transport that runs sites in threads. Sums are exact, so reply order has no effect."""

    def __init__(self, sites: Iterable[Site], thread_count: int | None = None) -> None:
        self.sites = {site.name: site for site in sites}
        on_gpu = any(site.device == "cuda" for site in self.sites.values())
        # On a GPU the threads only wait while their sites are trained as one batch.
        count = MAX_STACKED_SITES if on_gpu else thread_count or os.process_cpu_count() or 1
        self._executor = ThreadPoolExecutor(count, "site") if count > 1 else None

    def issue_credentials(self) -> None:
        """Issue the certificates with which sites authenticate each other in secure aggregation."""
        with tempfile.TemporaryDirectory(prefix="fedids-") as directory:
            authority = CertificateAuthority(Path(directory, "authority.json"))
            for name, site in self.sites.items():
                site.secure_aggregation.credentials = authority.issue_credentials(f"site:{name}")

    def get_site(self, name: str) -> Site:
        """Return the site `name`, in its state after its last task."""
        return self.sites[name]

    def list_available(self) -> list[str]:
        return sorted(self.sites)

    async def send_task(self, name: str, task: pb.Task) -> pb.Reply:
        if not self._executor:
            return self.sites[name].handle(task)
        return await asyncio.wrap_future(self._executor.submit(self.sites[name].handle, task))


def make_sites(dataset: FederatedDataset, compute: ComputeConfig | None = None) -> list[Site]:
    def make_site(name: str) -> Site:
        read = (lambda: dataset.conversations[name]) if name in dataset.conversations else None
        source = FlowSource(lambda: [dataset.sites[name]], conversations=read)
        site = Site(name, source, compute=compute)
        if attack := dataset.attackers.get(name):
            site.extra_postprocessors.append(UpdatePoisoning(attack))
        return site

    return list(map(make_site, dataset.sites))


async def run_in_process(
    plan: Plan,
    dataset: FederatedDataset,
    sites: Iterable[Site],
    on_round: Callable[[RoundRecord], None] = lambda _: None,
    evaluate_every: int | None = None,
    thread_count: int | None = None,
) -> RunOutput:
    if plan.aggregation.buffer_size:  # otherwise a slow site would delay those queued behind it
        thread_count = thread_count or min(len(dataset.sites), MAX_BUFFERED_THREADS)
    transport = InProcessTransport(sites, thread_count)
    return await run_federation(plan, dataset, transport, on_round, evaluate_every)


async def run_federation(
    plan: Plan,
    dataset: FederatedDataset,
    transport: InProcessTransport,
    on_round: Callable[[RoundRecord], None] = lambda _: None,
    evaluate_every: int | None = None,
) -> RunOutput:
    """Train `transport`'s sites under `plan`, and evaluate the model on `dataset.test`."""
    dispatcher = TaskDispatcher(transport, timeout=math.inf)  # sites queue for the cores
    if plan.privacy.secure:
        transport.issue_credentials()
    run = await TrainingRun.start(dispatcher, plan, dataset.test)
    history = []

    def record_round(_: object, record: RoundRecord) -> None:
        history.append(vars(record))
        on_round(record)

    await run.train(record_round, evaluate_every)
    output = await run.finalize(synthetic=dataset.synthetic)
    output.metrics["history"] = history
    collect_site_models(output, map(transport.get_site, transport.sites))
    return output


def collect_site_models(output: RunOutput, sites: Iterable[Site]) -> None:
    """Add the personalised models of `sites`, which only a local federation can reach."""
    for site in sites if output.model.header.plan.is_personalised else ():
        if model := site.personalise_model(output.model):
            output.site_models[site.name] = model
