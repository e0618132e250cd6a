"""FedNova (Wang et al., 2020): each delta is normalized by its site's number of steps."""

import math

import numpy as np

from fedids_common.plan import Plan, count_epoch_rows
from fedids_common.strategies.base import Global, Round, Strategy
from fedids_common.tensors import Tensors
from fedids_common.updates.update import Update


def count_local_steps(plan: Plan, row_count: int) -> int:
    """Derive the step count from `row_count`, so that a site cannot misreport it."""
    epoch_rows = count_epoch_rows(
        plan.network, min(row_count, plan.round_rows), plan.local.batch_size
    )
    return plan.local.epochs * math.ceil(epoch_rows / plan.local.batch_size)


def compute_effective_steps(plan: Plan, steps: int) -> float:
    """Sum the weights of `steps` gradients, each of which exceeds 1 under SGD with momentum."""
    rho = plan.local.momentum if plan.local.optimiser.lower() == "sgd" else 0
    return (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)


def normalize_update(plan: Plan, model: Global, update: Update) -> Tensors:
    steps = compute_effective_steps(plan, count_local_steps(plan, update.rows))
    delta = update.parameters.astype(float) - model.parameters
    weight = plan.get_update_weight(update.rows)
    return {"per_step": weight * delta / steps, "steps": np.array(weight * steps)}


def apply_normalized_delta(model: Global, this: Round) -> Global:
    mean_steps, per_step = this.sums["steps"] / this.rows, this.sums["per_step"] / this.rows
    return Global(model.parameters + (mean_steps * per_step).astype(np.float32))


FEDNOVA = Strategy(summands=normalize_update, advance=apply_normalized_delta, plan_fields=())
