"""A training run on one machine, from loaded logs to an evaluated model."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
from threadpoolctl import threadpool_limits

from fedids_common.plan import Plan
from fedids_common.planning.validation import validate_secure_plan
from fedids_common.training.compute import ComputeConfig
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.step_cache import INSTALL_DIRECTORY, has_compiler
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local import partitioning
from fedids_local.attacks import report_attacks
from fedids_local.partitioning import FederatedDataset, PartitionConfig
from fedids_local.site_evaluation import add_test_metrics, evaluate_at_sites
from fedids_local.transports.cluster import run_on_cluster
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_local.transports.launcher import Launcher
from fedids_server.run.run import RunOutput
from fedids_server.status import RoundRecord

log = logging.getLogger(__name__)
SYNTHETIC_ROW_COUNT = 20_000


@dataclass(frozen=True)
class LocalFederation:
    plan: Plan
    partition_config: PartitionConfig
    compute: ComputeConfig
    launcher: Launcher | None = None  # None runs the sites in this process
    metrics_address: str | None = None
    dask_client: Any = None  # its workers run the sites

    def prepare_dataset(
        self, logs: Mapping[str, pl.DataFrame] | None, test: pl.DataFrame | None = None
    ) -> FederatedDataset:
        """Validate the settings and partition `logs`, or synthetic traffic if `logs` is None."""
        Optimiser.from_plan(self.plan).validate(self.partition_config.partition == "centralized")
        is_default_engine = self.compute.resolve_device() == "cpu" and self.compute.engine == "auto"
        if is_default_engine and not INSTALL_DIRECTORY.exists() and has_compiler():
            log.info("To train faster, run `python -m fedids_common.training.install` once.")
        logs = logs or generate_synthetic_logs()
        dataset = partitioning.partition_dataset(logs, self.plan, self.partition_config, test)
        validate_secure_plan(self.plan, len(dataset.sites))
        return dataset.with_attacks(self.partition_config.attacks)

    def run(
        self, dataset: FederatedDataset, on_round: Callable[[RoundRecord], None] = lambda _: None
    ) -> RunOutput:
        """Train and test on `dataset`, calling `on_round` after each round."""
        plan, compute = self.partition_config.adapt_plan(self.plan), self.compute
        if launcher := self.launcher:
            from fedids_local.transports.loopback import run_over_grpc

            run = run_over_grpc(plan, dataset, launcher, compute, on_round, self.metrics_address)
        elif self.dask_client:
            run = run_on_cluster(plan, dataset, self.dask_client, compute, on_round)
        else:
            run = run_in_process(plan, dataset, make_sites(dataset, compute), on_round)
        # The sites' threads already use every core, so BLAS gets one.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as executor:
            if _is_event_loop_running():  # as in a notebook, where asyncio.run would fail
                output = executor.submit(asyncio.run, run).result()
            else:
                output = asyncio.run(run)
        add_test_metrics(output, dataset)
        metrics = output.metrics
        metrics["cut"] = self.partition_config.to_record() | {"clients": len(dataset.sites)}
        metrics["site_rows"] = {
            name: None if plan.privacy.epsilon else len(flows)
            for name, flows in dataset.sites.items()
        }
        attacks = self.partition_config.attacks or ()
        evaluate = partial(evaluate_at_sites, output, dataset)
        metrics |= report_attacks(attacks, dataset.attackers, evaluate, dataset.test)
        return output


def generate_synthetic_logs() -> dict[str, pl.DataFrame]:
    return {"synthetic": generate_flows(SYNTHETIC_ROW_COUNT, 42)}


def _is_event_loop_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
