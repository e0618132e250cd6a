"""SCAFFOLD (Karimireddy et al., 2020, option II): control variates cancel each site's drift."""

import numpy as np

from fedids_common.plan import Plan
from fedids_common.strategies.base import Global, Local, Nudge, Round, Strategy, Trained
from fedids_common.strategies.fednova import compute_effective_steps
from fedids_common.tensors import Tensors
from fedids_common.updates.update import clip_by_norm


def _should_correct_each_step(plan: Plan) -> bool:
    # The variates are in step units, which equal gradient units only for SGD. With any other
    # optimiser, the whole correction is applied after the local steps.
    return plan.local.optimiser.lower() == "sgd"


def get_correction(plan: Plan, model: Global, kept: Tensors) -> Nudge:
    correction = model.shared["control"] - kept.get("control", 0)
    return Nudge(offset=correction if _should_correct_each_step(plan) else None)


def update_site(plan: Plan, model: Global, kept: Tensors, trained: Trained) -> Local:
    server_control, site_control = model.shared["control"], kept.get("control", 0)
    parameters, max_norm = trained.parameters, plan.aggregation.update_limit
    total_rate = trained.rate * compute_effective_steps(plan, trained.steps)
    if not _should_correct_each_step(plan):
        parameters = parameters - total_rate * (server_control - site_control)
    change = clip_by_norm((model.parameters - parameters) / total_rate - server_control, max_norm)
    return Local(parameters, {"control": change}, {"control": site_control + change})


def update_server(model: Global, this: Round) -> Global:
    mean_change = (this.sums["control"] / this.sites).astype(np.float32)
    control = model.shared["control"] + this.sites / this.population * mean_change
    delta = (this.plan.aggregation.server_rate or 1.0) * (this.average - model.parameters)
    return Global(model.parameters + delta, {"control": control})


SCAFFOLD = Strategy(
    get_correction,
    update_site,
    advance=update_server,
    exchanges=("control",),
    plan_fields=("server_rate",),
)
