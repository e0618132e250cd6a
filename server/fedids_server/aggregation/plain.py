"""Aggregation in the clear, where each site's reply is validated and passed through the guards."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import NamedTuple

import numpy as np

from fedids_common.features import Pipeline
from fedids_common.model import scoring
from fedids_common.plan import MIN_ROWS, Plan
from fedids_common.planning.survey import is_plausible_survey, resolve_plan
from fedids_common.statistics.base import Statistic
from fedids_common.strategies import STRATEGIES
from fedids_common.tensors import InvalidMessageError, Tensors
from fedids_common.training.model_spec import ModelSpec
from fedids_common.updates import compression
from fedids_common.updates.update import RoundContext, Update
from fedids_common.wire.tensors import TensorSchema
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.accumulator import UpdateAccumulator
from fedids_server.aggregation.base import AggregatedUpdates, Aggregator, SiteCounts, UpdateSummary
from fedids_server.aggregation.buffer import rebase_update
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import TaskAssigner, assign_to_all
from fedids_server.guards.poisoning import PoisoningFilter
from fedids_server.guards.statistics import filter_summaries
from fedids_server.status import Exclusion


class _ReceivedUpdate(NamedTuple):
    update: Update
    loss: float
    guard: PoisoningFilter  # of the round that sent the task, which may be an earlier one


@dataclass(frozen=True)
class PlainAggregator(Aggregator):
    _scaler_rows: dict[str, int] = field(default_factory=dict, init=False)

    def get_run_id(self, plan: Plan) -> str:
        return token_hex(8)

    async def aggregate_surveys(self, task: pb.Task, plan: Plan) -> Plan:
        parse = partial(parse_survey, plan)
        surveys = await self.dispatcher.collect_quorum(assign_to_all(task), parse)
        self.site_rows.update({name: sum(s.classes.values()) for name, s in surveys.items()})
        return resolve_plan(plan, list(surveys.values()))

    async def aggregate_statistic(
        self, task: pb.Task, plan: Plan, pipeline: Pipeline, statistic: Statistic
    ) -> Tensors | None:
        limits = pipeline.limits
        schema = TensorSchema({"summary": statistic.summarize(np.zeros((1, len(limits))))})
        min_rows = 0 if task.HasField("profile") else MIN_ROWS  # a site may lack a class

        def parse_summary(_: str, reply: pb.Reply) -> tuple[Tensors, int]:
            row_count = _validate_row_count(reply, min_rows, plan.max_rows)
            summary = schema.parse_groups(reply.groups)["summary"]
            with np.errstate(over="ignore", invalid="ignore"):
                if row_count and not statistic.is_plausible(summary, row_count, limits):
                    raise InvalidMessageError("implausible", "its statistics are out of range")
            return summary, row_count

        replies = await self.dispatcher.collect_quorum(assign_to_all(task), parse_summary)
        non_empty = {name: reply for name, reply in replies.items() if reply[1]}
        summaries, outliers = filter_summaries(
            plan, pipeline, statistic, non_empty, self._scaler_rows
        )
        if not task.HasField("profile"):
            self._scaler_rows.clear()
            self._scaler_rows.update({name: reply[1] for name, reply in non_empty.items()})
        self.outliers.update(outliers)
        if not (total_rows := sum(row_count for _, row_count in summaries.values())):
            return None
        return statistic.aggregate((summary for summary, _ in summaries.values()), total_rows)

    async def aggregate_counts(self, task: pb.Task, plan: Plan) -> SiteCounts:
        schema = TensorSchema({"counts": scoring.make_empty_counts(len(plan.found.classes))})

        def parse_counts(_: str, reply: pb.Reply) -> Tensors:
            row_count = _validate_row_count(reply, 0, int(plan.max_rows * plan.holdout))
            counts = schema.parse_groups(reply.groups)["counts"]
            with np.errstate(over="ignore", invalid="ignore"):
                if not scoring.is_consistent(counts, row_count):
                    raise InvalidMessageError("implausible", f"its counts do not fit {row_count=}")
            return counts if row_count else {}

        if busy := self.buffers[task.run].pending:  # waiting for them would stall the rounds
            idle = set(self.dispatcher.transport.list_available()) - busy.keys()
            replies = await self.dispatcher.collect(dict.fromkeys(idle, task), parse_counts)
        else:
            replies = await self.dispatcher.poll(task, parse_counts)
        return {name: counts for name, counts in replies.items() if counts}

    async def aggregate_updates(
        self, assign_tasks: TaskAssigner, model_spec: ModelSpec, state: Checkpoint
    ) -> AggregatedUpdates:
        progress, plan, round_number = state.progress, state.progress.plan, state.progress.round + 1
        parse_update = _make_update_parser(model_spec, state.next_round)
        strategy = STRATEGIES[plan.aggregation.strategy]
        create_accumulator = partial(UpdateAccumulator, strategy, plan, state.model)
        accumulator, guard = create_accumulator(), PoisoningFilter(model_spec, state, [])
        checked: dict[str, Exclusion | None] = {}

        def start_attempt(available: list[str], attempt: int) -> dict[str, pb.Task]:
            nonlocal accumulator, guard  # replaced, to discard the updates of a failed attempt
            tasks = assign_tasks(available, attempt)
            accumulator, guard = create_accumulator(), PoisoningFilter(model_spec, state, tasks)
            checked.clear()
            return tasks

        def receive_update(_: str, reply: pb.Reply) -> _ReceivedUpdate:
            return _ReceivedUpdate(parse_update(reply), reply.loss, guard)

        def add_update(name: str, received: _ReceivedUpdate) -> UpdateSummary:
            # A dropped update still counts as a reply, or its site could deny the round its quorum.
            update, origin = received.update, received.guard.state.next_round
            staleness = round_number - origin.round_number
            summary = UpdateSummary(
                update.rows, received.loss, staleness, origin.is_clipped(update)
            )
            # An unscreened site is screened before the next round.
            is_unscreened = plan.screens_sites and name not in progress.site_rows
            if is_unscreened or name in progress.exclusions:
                return summary
            if name in received.guard.sites_to_check:
                checked[name] = received.guard.find_harm(name, update)
            if checked.get(name):
                self.dispatcher.status.record_rejection("harmful")
            else:
                accumulator.add(name, rebase_update(update, origin, state))
            return summary

        if buffer_size := plan.aggregation.buffer_size:
            # The last round waits for every task, so that even the slowest site contributes.
            size = buffer_size if round_number < plan.rounds else math.inf
            buffer = self.buffers[progress.run]
            updates = await buffer.collect(self.dispatcher, start_attempt, receive_update, size)
            replies = {name: add_update(name, received) for name, received in updates.items()}
        else:  # each update is added on arrival, and then freed
            replies = await self.dispatcher.collect_quorum(
                start_attempt, lambda name, reply: add_update(name, receive_update(name, reply))
            )
        accepted = {name: replies[name] for name in replies if name in accumulator.site_weights}
        row_counts, losses, _, _ = zip(*(accepted or replies).values(), strict=True)
        loss = float(np.average(losses, weights=row_counts))
        return AggregatedUpdates(accepted, loss, accumulator.finish, checked)


def parse_survey(plan: Plan, _: str, reply: pb.Reply) -> pb.Survey:
    row_count = _validate_row_count(reply, MIN_ROWS, plan.max_rows)
    if not is_plausible_survey(reply.survey, plan, row_count):
        raise InvalidMessageError("implausible", "its classes or columns are invalid")
    return deepcopy(reply.survey)  # a reference would keep the whole reply in memory


def _make_update_parser(spec: ModelSpec, context: RoundContext) -> Callable[[pb.Reply], Update]:
    plan, size, template = context.plan, len(context.parameters), spec.template_groups
    exchanges = STRATEGIES[plan.aggregation.strategy].create_zero_exchanges(size)
    if plan.compresses:
        template = compression.create_template(size) | {"buffers": template["buffers"]}
    schema = TensorSchema(template | {"strategy": exchanges})
    masks = {key: np.full(a.shape, "running_var" in key) for key, a in template["buffers"].items()}
    is_variance = spec.buffers.flatten(masks)

    def parse_update(reply: pb.Reply) -> Update:
        row_count = _validate_row_count(reply, MIN_ROWS, plan.max_rows)
        vectors = schema.parse_vectors(reply.groups)
        if not (0 <= reply.loss < 1e30 and 0 <= reply.seconds < 1e9):
            raise InvalidMessageError("implausible", "its loss or seconds is out of range")
        if (vectors["buffers"] * is_variance).min(initial=0) < 0:
            raise InvalidMessageError("implausible", "its running_var is negative")
        extra = dict(zip(exchanges, vectors["strategy"].reshape(-1, size), strict=True))
        if plan.compresses:
            vectors["parameters"] = compression.decompress_parameters(vectors, context)
        update = Update(vectors["parameters"], row_count, extra, vectors["buffers"])
        if not context.is_within_bounds(update):
            raise InvalidMessageError("norm", "the norm of its update exceeds update_limit")
        return update

    return parse_update


def _validate_row_count(reply: pb.Reply, minimum: int, maximum: int) -> int:
    # The message omits the value: each new message is logged, so a site could flood the log.
    if not minimum <= reply.rows <= maximum:
        raise InvalidMessageError("rows", f"its row count is not between {minimum} and {maximum}")
    return reply.rows
