"""Secure aggregation, where only masked sums can be validated and no site can be identified."""

import itertools
import logging
import math

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.features import Pipeline
from fedids_common.masking import encoding
from fedids_common.masking.graph import MIN_SITES
from fedids_common.masking.query_id import compute_query_id
from fedids_common.model import scoring
from fedids_common.plan import MIN_ROWS, Plan
from fedids_common.planning.survey import is_plausible_survey, resolve_plan
from fedids_common.statistics.base import Statistic
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global, Round
from fedids_common.tensors import Array, TensorGroups, Tensors
from fedids_common.training.model_spec import ModelSpec
from fedids_common.updates.update import Update
from fedids_common.wire.versions import MAX_MESSAGE_BYTES
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.base import AggregatedUpdates, Aggregator, SiteCounts, UpdateSummary
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import TaskAssigner, assign_to_all
from fedids_server.masking.masked_sum import QuorumError, UnmaskingError, compute_masked_sum

log = logging.getLogger(__name__)
MAX_EVALUATION_ATTEMPTS = 3
MAX_VECTOR_BYTES = MAX_MESSAGE_BYTES - 1024


class InvalidAggregateError(FedidsError):
    def __init__(self) -> None:
        super().__init__(
            "A masked sum is outside the range that valid replies can give",
            "check the sites' data, or run once without --secure to identify the site.",
        )


class SecureAggregator(Aggregator):
    min_sites = MIN_SITES

    def get_run_id(self, plan: Plan) -> str:
        return self.journal.get_run_id(plan)

    async def aggregate_surveys(self, task: pb.Task, plan: Plan) -> Plan:
        template = encoding.encode_survey(pb.Survey())
        total, sites = await self._sum_vectors(assign_to_all(task), template)
        try:
            survey = encoding.decode_survey(total, len(sites))
        except ValueError:
            raise InvalidAggregateError from None
        row_count, max_rows = sum(survey.classes.values()), plan.max_rows * len(sites)
        if not (0 < row_count <= max_rows and is_plausible_survey(survey, plan, row_count)):
            raise InvalidAggregateError
        all_rows = row_count if plan.aggregation.guards else None
        return resolve_plan(plan, [survey]).with_overrides(all_rows=all_rows)

    async def aggregate_statistic(
        self, task: pb.Task, plan: Plan, pipeline: Pipeline, statistic: Statistic
    ) -> Tensors | None:
        template = {"summary": statistic.summarize(np.zeros((1, len(pipeline.limits))))}
        sums, row_count, _ = await self._sum_groups(assign_to_all(task), template, plan.max_rows)
        if row_count and not statistic.is_plausible(sums["summary"], row_count, pipeline.limits):
            raise InvalidAggregateError
        return statistic.finalize(sums["summary"], row_count) if row_count else None

    async def aggregate_counts(self, task: pb.Task, plan: Plan) -> SiteCounts:
        template = {"counts": scoring.make_empty_counts(len(plan.found.classes))}
        try:
            sums, row_count, _ = await self._sum_groups(
                assign_to_all(task), template, int(plan.max_rows * plan.holdout), is_optional=True
            )
            if not scoring.is_consistent(sums["counts"], row_count):
                raise InvalidAggregateError
        except (QuorumError, UnmaskingError, InvalidAggregateError) as error:
            log.warning("The model could not be evaluated. %s", error)
            return {}
        return {"all sites": sums["counts"]} if row_count else {}

    async def aggregate_updates(
        self, assign_tasks: TaskAssigner, model_spec: ModelSpec, state: Checkpoint
    ) -> AggregatedUpdates:
        plan, model = state.progress.plan, state.model
        unchanged = Update(model.parameters, MIN_ROWS, model.shared, state.buffers)
        template = encoding.compute_update_summands(plan, model, unchanged, 0)
        try:
            sums, row_count, sites = await self._sum_groups(assign_tasks, template, plan.max_rows)
            if row_count < MIN_ROWS * len(sites):
                raise InvalidAggregateError
            means = {k: np.asarray(a / row_count, np.float32) for k, a in sums["weighted"].items()}
            extra = {key: sums["strategy"][key] / len(sites) for key in model.shared}
            # The mean of updates that are within the bounds is within them too.
            if not state.next_round.is_within_bounds(Update(means["parameters"], row_count, extra)):
                raise InvalidAggregateError
        except (UnmaskingError, InvalidAggregateError) as error:
            if not self.dispatcher.retry_forever:
                raise
            # The round is not repeated, because the two sums could be subtracted.
            self.dispatcher.status.record_rejection("sum")
            log.warning("Round %d leaves the model unchanged. %s", state.progress.round + 1, error)
            return AggregatedUpdates({}, 0.0, lambda _: (model, state.buffers), {})

        def finish_round(population: int) -> tuple[Global, Array]:
            average = means["parameters"]
            totals = Round(plan, average, sums["strategy"], len(sites), row_count, population)
            return STRATEGIES[plan.aggregation.strategy].advance(model, totals), means["buffers"]

        summaries = dict.fromkeys(sites, UpdateSummary())
        return AggregatedUpdates(summaries, float(means["loss"]), finish_round, {})

    async def _sum_groups(
        self, assign: TaskAssigner, template: TensorGroups, max_rows: int, is_optional: bool = False
    ) -> tuple[TensorGroups, int, list[str]]:
        """Return the summed groups, the row count (at most `max_rows` per site) and the sites."""
        vector = encoding.encode_groups(0, template)
        total, sites = await self._sum_vectors(assign, vector, is_optional)
        row_count, sums = encoding.decode_groups(total, template)
        if not (row_count.is_integer() and 0 <= row_count <= max_rows * len(sites)):
            raise InvalidAggregateError
        return sums, int(row_count), sites

    async def _sum_vectors(
        self, assign: TaskAssigner, template: Array, is_optional: bool = False
    ) -> tuple[Array, list[str]]:
        """Retry a masked sum until a quorum completes it, or only a few times if `is_optional`."""
        if template.nbytes > MAX_VECTOR_BYTES:
            raise FedidsError(
                f"A masked vector has {template.nbytes:,} bytes; the limit is {MAX_VECTOR_BYTES:,}",
                "use a smaller network or table with --secure.",
            )
        dispatcher = self.dispatcher
        for attempt in itertools.count():
            available = await dispatcher.wait_for_quorum(MIN_SITES)
            tasks = assign(available, attempt)
            quorum = math.ceil(dispatcher.quorum * len(tasks) / len(available))
            try:
                result = await compute_masked_sum(dispatcher, tasks, template, quorum, self.journal)
                break
            except QuorumError as error:
                if is_optional and attempt + 1 >= MAX_EVALUATION_ATTEMPTS:
                    raise
                await dispatcher.wait_before_retry(str(error).rstrip("."), tasks, attempt + 1)
        if (task := next(iter(tasks.values()))).HasField("train"):
            self.journal.discard_except(compute_query_id(task))  # the checkpoint covers the others
        dispatcher.status.set_waiting_for("")
        return result
