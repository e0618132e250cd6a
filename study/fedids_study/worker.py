"""The execution of one trial, in the main process, a worker process or a Dask worker."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from fedids_base.errors import FedidsError
from fedids_client.fine_tuning import fine_tune_model
from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_common.plugins import deserialize_plugins
from fedids_common.tensors import Array
from fedids_common.training.compute import ComputeConfig
from fedids_common.training.step_cache import has_compiler
from fedids_local.attacks import report_attacks
from fedids_local.partitioning import FederatedDataset
from fedids_local.site_evaluation import evaluate_at_sites, predict_at_sites
from fedids_local.transports.cluster import run_on_cluster
from fedids_local.transports.dask_client import ClusterError
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_study.baselines import BASELINES
from fedids_study.metrics import TrialResult, compute_trial_metrics
from fedids_study.trial import Trial
from fedids_study.views import VIEWS


def run_trial(
    key: str,
    trial: Trial,
    federation: FederatedDataset,
    compute: ComputeConfig,
    plugins: bytes,
    dask_client: Any = None,
) -> tuple[str, TrialResult | FedidsError]:
    """Run `trial`. An error, such as divergence, is returned so that other trials continue."""
    logging.getLogger("fedids_server").setLevel(logging.ERROR)
    deserialize_plugins(plugins)
    try:
        plan = resolve_plan_from_flows(trial.plan, federation.train)
        start_time = time.perf_counter()
        with threadpool_limits(1):
            if trial.method.algorithm not in BASELINES:
                predictions, result = _train_federated(trial, federation, compute, dask_client)
            else:
                predictions, result = BASELINES[trial.method.algorithm](plan, federation), {}
    except ClusterError:
        raise
    except FedidsError as error:
        return key, error
    result["seconds"] = time.perf_counter() - start_time
    return key, compute_trial_metrics(plan, federation, predictions) | result


def _train_federated(
    trial: Trial, federation: FederatedDataset, compute: ComputeConfig, dask_client: Any
) -> tuple[list[Array], TrialResult]:
    """Return the test-set predictions, and the costs and history of the run."""
    plan, federation = trial.plan, federation.with_attacks(trial.attacks)
    if compute.engine == "auto" and trial.is_full_paper_run and has_compiler():
        compute = replace(compute, engine="compiled")  # many runs share each compiled network
    if trial.method.view:
        plan, federation = VIEWS[trial.method.view](plan, federation)
    if dask_client:
        output = asyncio.run(run_on_cluster(plan, federation, dask_client, compute))
    else:
        sites = make_sites(federation, compute)
        output = asyncio.run(run_in_process(plan, federation, sites, thread_count=1))
    metrics, model = output.metrics, output.model
    if trial.method.algorithm == "fine-tuned":
        for name, flows in federation.sites.items():
            output.site_models[name] = fine_tune_model(model, flows)
    result: TrialResult = {
        **{key: metrics[key] for key in ("parameters", "bytes_sent", "bytes_received")},
        "model_bytes": len(model.to_bytes()),
        "updates": sum(len(record["completed"]) for record in metrics["history"]),
        "history": [
            # A private run reports no loss, which its records give as 0.
            {"round": r["round"], "loss": r["loss"] or None, "accuracy": r["metrics"]["accuracy"]}
            for r in metrics["history"]
            if r["metrics"]
        ],
    }
    evaluate = partial(evaluate_at_sites, output, federation)
    result |= report_attacks(trial.attacks, federation.attackers, evaluate, federation.test)
    if federation.validation is not None:
        items = evaluate(federation.validation).items()
        result["validation"] = {k: value for k, value in items if isinstance(value, float | None)}
    return [predict_at_sites(output, federation, federation.test)], result
