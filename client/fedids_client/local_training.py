"""A site's training in one round."""

import math
from dataclasses import replace

import numpy as np

from fedids_base.seeds import create_rng
from fedids_client.postprocessing import PendingUpdate
from fedids_client.run_context import RunContext, TaskRequest
from fedids_common.model.personalisation import list_tensors, replace_tensors, select_tensors
from fedids_common.plan import PRIOR_ROWS, Plan
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global, Trained
from fedids_common.strategies.fedprox import add_proximal_term
from fedids_common.tensors import Array, TensorGroups, Weights
from fedids_common.training.examples import Examples
from fedids_common.training.oversampling import oversample_classes
from fedids_common.training.trainer import Trainer
from fedids_common.training.training_task import TrainingTask
from fedids_common.updates.update import RoundContext, Update


def build_training_task(request: TaskRequest, examples: Examples, site_name: str) -> TrainingTask:
    """Sample and augment `examples` for one round, with a generator seeded by the plan."""
    plan, local, round_number = request.plan, request.plan.local, request.task.train.round
    rng = create_rng(plan.seed, "train", round_number, site_name)
    if len(examples) > plan.round_rows:
        indices = rng.choice(len(examples), plan.round_rows, replace=False)
        examples = replace(examples, x=examples.x[indices], y=examples.y[indices])
    examples = examples.with_feature_dropout(rng)
    if local.stand_ins:
        examples = oversample_classes(examples, plan, request.groups.get("stand_ins", {}), rng)
    shift = compute_prior_shift(plan, np.bincount(examples.y, minlength=len(plan.found.classes)))
    rate = plan.get_learning_rate(round_number)
    return TrainingTask(examples.x, examples.y, local.epochs, local.batch_size, rate, rng, shift)


def compute_prior_shift(plan: Plan, counts: Array) -> Array | None:
    """Compute the logit offsets for the class `counts`, so that absent classes are not unlearnt."""
    if not plan.local.balance:
        return None
    prior = np.array(plan.found.prior)
    return np.asarray(np.log((counts + PRIOR_ROWS * prior) / (counts.sum() + PRIOR_ROWS) / prior))


def train_locally(
    run: RunContext, request: TaskRequest, trainer: Trainer, training: TrainingTask, row_count: int
) -> tuple[TensorGroups, float]:
    """Train with the strategy's hooks, and return the postprocessed update and the loss."""
    task, plan, groups = request
    state = run.state_store.load_state(task.run, task.train.last_accepted)
    strategy, kept = STRATEGIES[plan.aggregation.strategy], state.get("strategy", {})
    spec, personal = trainer.model_spec, state.get("personal", {})
    start = spec.from_groups(
        replace_tensors(groups, select_tensors(personal, plan.local_parameters))
    )
    model = Global(spec.from_groups(groups).parameters, groups["strategy"])
    step_count = plan.local.epochs * math.ceil(len(training.y) / plan.local.batch_size)
    compiled = run.compute.should_compile(trainer, plan.rounds * plan.fraction * step_count)
    training = replace(training, optimiser_state=state.get("optimiser", {}), compiled=compiled)

    nudge = strategy.before(plan, replace(model, parameters=start.parameters), kept)
    result = trainer.fit(start, replace(training, pull=nudge.pull, offset=nudge.offset))
    shared = result.weights
    if patterns := plan.local_parameters:  # the update repeats the server's values for them
        trained_groups = spec.to_groups(shared)
        state["personal"] = select_tensors(list_tensors(trained_groups), patterns)
        received = select_tensors(list_tensors(groups), patterns)
        shared = spec.from_groups(replace_tensors(trained_groups, received))
    elif plan.is_personalised:  # Ditto (Li et al., 2021) pulls a second model towards the global
        pull, offset = add_proximal_term(plan, model, kept)
        own_task = replace(training, pull=pull, offset=offset, optimiser_state={})
        own = trainer.fit(spec.from_groups(replace_tensors(groups, personal)), own_task)
        state["personal"] = list_tensors(spec.to_groups(own.weights))
    trained = Trained(shared.parameters, result.steps, training.learning_rate)
    local = strategy.after(plan, model, kept, trained)

    state["strategy"] = local.kept
    state["optimiser"] = result.optimiser_state if plan.local.keep_optimiser else {}
    update = Update(local.parameters, row_count, local.extra, shared.buffers)
    pending = PendingUpdate(update, RoundContext(plan, task.train.round, model.parameters), state)
    for postprocessor in run.postprocessors:
        postprocessor.process_update(pending)
    run.state_store.save_state(task.run, task.train.last_accepted, task.train.round, state)

    update = pending.update
    weights = spec.to_groups(Weights(update.parameters, update.buffers))
    if pending.compressed_delta:
        weights = pending.compressed_delta | {"buffers": weights["buffers"]}
    return weights | {"strategy": update.extra}, result.loss
