"""A training round, which samples sites, aggregates their updates and advances the model."""

import hashlib
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.plan import Plan
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Candidates, Global
from fedids_common.tensors import Array, Weights
from fedids_common.training.model_spec import ModelSpec
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.base import Aggregator
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import build_task
from fedids_server.guards.poisoning import record_strikes
from fedids_server.status import RoundRecord


def shuffle_sites(
    available: Collection[str], plan: Plan, round_number: int, attempt: int = 0
) -> list[str]:
    """Return `available` in a seeded random order, whose prefixes are uniform samples."""
    seed = f"{plan.seed} {round_number} {attempt}"
    return sorted(available, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def _select_sites(idle: set[str], size: int, state: Checkpoint, attempt: int) -> list[str]:
    """Return the `idle` sites that the strategy selects, or else a sample of `size` of them."""
    progress, plan, round_number = state.progress, state.progress.plan, state.progress.round + 1
    if size <= 0 or not idle:
        return []
    names = shuffle_sites(idle, plan, round_number, attempt)
    if not (select := STRATEGIES[plan.aggregation.strategy].select):
        return sorted(names[:size])
    rows = {name: progress.site_rows.get(name, 0) for name in names}
    losses = {name: progress.last_losses.get(name, math.inf) for name in names}
    result: object = select(plan, state.model, Candidates(round_number, names, size, rows, losses))
    selected = set(map(str, result)) if isinstance(result, Iterable) else set()
    if isinstance(result, str) or not (selected and selected <= idle):
        raise FedidsError(f"`select` must return a list of candidates' names, got {result!r:.200}.")
    return sorted(selected)


async def train_round(
    aggregator: Aggregator, model_spec: ModelSpec, state: Checkpoint
) -> tuple[Checkpoint, RoundRecord]:
    progress, status, started_at = state.progress, aggregator.dispatcher.status, time.perf_counter()
    plan, round_number = progress.plan, progress.round + 1
    groups = state.pipeline.groups | model_spec.to_groups(state.weights)
    groups["strategy"] = state.model.shared
    if plan.local.stand_ins:
        groups["stand_ins"] = state.fitted["stand_ins"]
    task = build_task(progress.run, plan, groups, train=pb.Task.Train(round=round_number))
    available, sampled = list[str](), list[str]()
    busy = aggregator.buffers[progress.run].pending  # empty without `buffer_size`
    carried_over = set(busy)

    def assign_tasks(names: list[str], attempt: int) -> dict[str, pb.Task]:
        nonlocal available, sampled
        available = names
        min_sites = max(aggregator.min_sites, plan.aggregation.buffer_size or 0)
        size = max(min_sites, plan.get_sample_size(len(names))) - len(busy)
        sampled = _select_sites(set(names) - busy.keys(), size, state, attempt)
        status.record_sampled(len(sampled))
        last = {name: progress.last_accepted.get(name, 0) for name in sampled}
        variants = {n: pb.Task(train=pb.Task.Train(last_accepted=n)) for n in set(last.values())}
        for variant in variants.values():
            variant.MergeFrom(task)
        return {name: variants[last[name]] for name in sampled}

    updates = await aggregator.aggregate_updates(assign_tasks, model_spec, state)
    trained_at = time.perf_counter()
    asked = carried_over.union(sampled)
    resumed = updates.sites.keys() - asked  # in a journalled sum, and disconnected since
    status.record_sampled(len(resumed))
    summaries = updates.sites.items()
    # A site stores its state under the round of its task.
    task_rounds = {name: round_number - summary.staleness for name, summary in summaries}
    available = aggregator.dispatcher.drop_declining(available)
    changes = {
        "round": round_number,
        "available_sites": available,
        "last_accepted": progress.last_accepted | task_rounds,
        "update_count": progress.update_count + len(updates.sites),
        "clipped_count": progress.clipped_count + sum(s.is_clipped for _, s in summaries),
    }
    if STRATEGIES[plan.aggregation.strategy].select:
        changes["last_losses"] = progress.last_losses | {name: s.loss for name, s in summaries}
    progress = record_strikes(progress.model_copy(update=changes), updates.checked)
    state = replace(state, progress=progress)
    if updates.sites:
        state = _apply_model(state, *updates.finish(len(available)))
    seconds = {"train": trained_at - started_at, "aggregate": time.perf_counter() - trained_at}
    pending_count = sum(len(buffer.pending) for buffer in aggregator.buffers.values())
    status.record_completed(len(updates.sites), pending_count)
    ended, completed = sorted((asked | resumed) - busy.keys()), list(updates.sites)
    late = {name: summary.staleness for name, summary in summaries if summary.staleness}
    return state, RoundRecord(round_number, ended, completed, updates.loss, seconds, None, late)


def _apply_model(state: Checkpoint, model: Global, buffers: Array) -> Checkpoint:
    """Store `model` and `buffers` in `state`, and update their moving average."""
    plan, round_number = state.progress.plan, state.progress.round
    if not np.isfinite(model.parameters).all():
        message = f"Training has diverged in round {round_number}"
        raise FedidsError(message, "lower learning_rate or server_rate with --set.")
    smoothed = Weights(model.parameters, buffers)
    # The decay starts low, so that the early rounds do not dominate a short run.
    if decay := min(plan.aggregation.smoothing, 1 - 1 / math.sqrt(round_number)):
        pairs = zip(state.smoothed, smoothed, strict=True)
        smoothed = Weights(*(decay * old + (1 - decay) * new for old, new in pairs))
    return replace(state, model=model, buffers=buffers, smoothed=smoothed)
