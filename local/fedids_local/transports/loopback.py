"""The gRPC transport: a server on loopback, with clients that a `Launcher` starts."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_client.site import Site
from fedids_common.plan import Plan
from fedids_common.planning.plugin_settings import get_plan_plugins
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_common.plugins import serialize_plugins
from fedids_common.training.compute import ComputeConfig
from fedids_common.wire.channels import MAX_CONNECTIONS
from fedids_flows.writing import write_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import collect_site_models
from fedids_local.transports.launcher import CONVERSATIONS_FILE, Launcher, LaunchSpec
from fedids_server.checkpoint import Checkpoint, CheckpointStore
from fedids_server.options import ServerOptions
from fedids_server.run.run import RunOutput
from fedids_server.server import Server, open_server
from fedids_server.status import RoundRecord


class _HistoryStore(CheckpointStore):
    """A store that keeps only the history, since a run in a temporary directory never resumes."""

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        pass


async def run_over_grpc(
    plan: Plan,
    dataset: FederatedDataset,
    launcher: Launcher,
    compute: ComputeConfig,
    on_round: Callable[[RoundRecord], None] = lambda _: None,
    metrics_address: str | None = None,
) -> RunOutput:
    """Train under `plan` with a client for each site of `dataset`, started by `launcher`."""
    if (site_count := len(dataset.sites)) > MAX_CONNECTIONS:
        cause = f"A server accepts {MAX_CONNECTIONS:,} sites, and the run has {site_count:,}"
        raise FedidsError(cause, "use --transport inprocess or dask.")
    options = ServerOptions(
        listen="127.0.0.1:0",
        clients=site_count,
        deadline=3600,  # sites share the cores, and a crash shows as a closed connection
        grace=5,
        metrics=metrics_address,
        once=True,
        retry_forever=False,
        synthetic=dataset.synthetic,
    )
    needs_torch = compute.needs_torch(resolve_plan_from_flows(plan, dataset.train))
    preload = ["fedids_common.training.eager_engine"] if needs_torch else []
    with tempfile.TemporaryDirectory(prefix="fedids-") as root:
        directories = {name: Path(root, "sites", name) for name in dataset.sites}
        for name, flows in dataset.sites.items():
            write_flows(flows, directories[name] / "flows.parquet")
            if name in dataset.conversations:
                dataset.conversations[name].write_parquet(directories[name] / CONVERSATIONS_FILE)
        async with open_server(Path(root, "server"), plan, options) as server:
            server.checkpoints = _HistoryStore(Path(root, "server"))
            spec = LaunchSpec(
                server=server.address,
                token=server.members.issue_token(3600, len(directories)),
                directories={name: str(path) for name, path in directories.items()},
                compute=asdict(compute),
                attackers={name: a.model_dump() for name, a in dataset.attackers.items()},
                preload=preload,
                plugins=serialize_plugins(get_plan_plugins(plan)).hex(),
            )
            try:
                launcher.start(spec)
                for module in preload:  # for the server, while the fork server imports it too
                    import_module(module)
                output = await _serve_run(server, dataset, launcher, on_round)
            finally:
                launcher.stop()
        collect_site_models(output, (Site(name, None, path) for name, path in directories.items()))
    output.metrics["delivered"] = sum(site.model > 0 for site in server.status.sites.values())
    return output


async def _serve_run(
    server: Server,
    dataset: FederatedDataset,
    launcher: Launcher,
    on_round: Callable[[RoundRecord], None],
) -> RunOutput:
    task = asyncio.create_task(server.serve(dataset.test, on_round))
    try:
        while server.status.phase == "waiting" and not task.done():
            if failure := launcher.poll_failure():
                raise FedidsError(f"{failure} before training began; see the messages above.")
            await asyncio.wait([task], timeout=0.2)
        output = await task
    finally:
        task.cancel()
    assert output, "a new state directory holds no finished run"
    return output
