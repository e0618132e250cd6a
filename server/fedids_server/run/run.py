"""A training run, from its initialization to the evaluated model."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Literal, Self, cast

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.model import acceptance, anomaly, scoring
from fedids_common.model.file import Model, ModelHeader
from fedids_common.model.site_metrics import SiteResults
from fedids_common.plan import Plan
from fedids_common.tensors import Array, TensorGroups, Weights, compute_softmax
from fedids_common.training.architecture import Architecture
from fedids_common.training.examples import Examples
from fedids_common.training.model_spec import ModelSpec
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.base import Aggregator, SiteCounts
from fedids_server.aggregation.plain import PlainAggregator
from fedids_server.aggregation.secure import SecureAggregator
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import TaskDispatcher, build_task
from fedids_server.guards.exclusion import notify_excluded, report_guards
from fedids_server.guards.reference_set import SKETCH_GROUP
from fedids_server.masking.journal import SumJournal
from fedids_server.run import evaluation
from fedids_server.run.conversations import ConversationRun
from fedids_server.run.initialization import initialize_run
from fedids_server.run.rounds import train_round
from fedids_server.run.screening import screen_new_sites
from fedids_server.status import RoundRecord

log = logging.getLogger(__name__)
DEFAULT_EVALUATION_COUNT = 20  # in a run
MAX_QUIET_CLIPPED_SHARE = 0.1  # the first rounds of a healthy run often reach `update_limit`


class RunMetrics(scoring.Metrics, SiteResults, total=False):
    """The content of metrics.json, whose keys docs/training.md defines."""

    evaluated_on: Literal["test", "held_back", "nothing"]
    held_back: scoring.Metrics | None
    failure: str
    set_aside: dict[str, str]
    capped_sites: list[str] | None  # this key and the next: None if the updates are masked
    clipped_share: float | None
    conversation_model: dict[str, Any]  # a ConversationSummary, if the run trained one
    run: str
    created: str
    fedids: str
    sites: int
    synthetic: bool
    epsilon: float | None
    model: int
    threshold: float
    plan: dict[str, Any]
    parameters: int
    seconds: float
    bytes_sent: int
    bytes_received: int
    history: list[dict[str, Any]]  # the fields of each RoundRecord
    withheld: str  # only from a server
    without_repeats: scoring.Metrics | None  # this key and the rest: only from a local federation
    cut: dict[str, Any]
    site_rows: dict[str, int | None]
    delivered: int
    attacks: list[dict[str, Any]]
    attack_success_rate: float | None


@dataclass(frozen=True)
class RunOutput:
    model: Model
    metrics: RunMetrics
    # The personalised models, which only a local federation's transport can collect.
    site_models: dict[str, Model] = field(default_factory=dict)


class TrainingRun:
    def __init__(
        self,
        dispatcher: TaskDispatcher,
        state: Checkpoint,
        test: pl.DataFrame | None,
        journal: SumJournal | None = None,
    ) -> None:
        """Continue from `state`. Without `test` flows, the sites' validation sets are scored."""
        if state.progress.plan.is_personalised:
            test = None  # only a site can score its own model
        self.state, self.test = state, test
        self._all_sites = _create_aggregator(self.plan, dispatcher, journal)
        self._conversations = state.conversations and ConversationRun(
            self._all_sites, state.conversations
        )
        self.model_spec = ModelSpec(Architecture.from_plan(self.plan, state.pipeline.width))
        self._test = None if test is None else Examples.from_flows(test, self.plan, state.pipeline)
        self._status = status = dispatcher.status
        self._started_at = time.perf_counter()
        self._initial_bytes = status.bytes_sent, status.bytes_received
        status.run, status.round = state.progress.run, state.progress.round
        status.record_run_start(self.plan.rounds_to_train, self.plan.privacy.epsilon)
        report_guards(status, state.progress)
        if status.unguarded:
            log.warning("%s", status.unguarded)

    @classmethod
    async def start(
        cls,
        dispatcher: TaskDispatcher,
        requested: Plan,
        test: pl.DataFrame | None,
        journal: SumJournal | None = None,
    ) -> Self:
        dispatcher.status.set_phase("agreeing")
        aggregator = _create_aggregator(requested, dispatcher, journal)
        try:
            state = await initialize_run(aggregator, requested)
            if state.progress.plan.trains_conversations:
                state = replace(
                    state, conversations=await ConversationRun.initialize(aggregator, state)
                )
        except FedidsError:
            aggregator.journal.release_run_id()
            raise
        return cls(dispatcher, state, test, aggregator.journal)

    @property
    def plan(self) -> Plan:
        return self.state.progress.plan

    @property
    def _aggregator(self) -> Aggregator:
        return self._all_sites.exclude(self.state.progress.exclusions)

    async def train(
        self, after_round: Callable[[Checkpoint, RoundRecord], None], evaluate_every: int | None
    ) -> None:
        self._status.set_phase("training")
        self._all_sites.journal.release_run_id()
        interval = evaluate_every or max(1, self.plan.rounds // DEFAULT_EVALUATION_COUNT)
        while self.state.progress.round < self.plan.rounds_to_train:
            previous = self.state.progress.exclusions
            record = await self._train_round()
            report_guards(self._status, self.state.progress)
            if (exclusions := self.state.progress.exclusions) != previous:
                added = {name: exclusions[name] for name in exclusions if name not in previous}
                await notify_excluded(self._all_sites.dispatcher, added)
            if record.round % interval == 0 and self.plan.found.classifier:
                started_at = time.perf_counter()
                metrics = await self._evaluate()
                seconds = record.seconds | {"evaluate": time.perf_counter() - started_at}
                record = replace(record, metrics=metrics, seconds=seconds)
            after_round(self.state, record)
            self._status.record_round(record)

    async def _train_round(self) -> RoundRecord:
        """Train each of the run's networks for one round, and return the last one's record."""
        if self._conversations and self.state.progress.round < self.plan.conversation_rounds:
            record = await self._conversations.train_round(self.state)
            self.state = replace(self.state, conversations=self._conversations.state)
            if not self.plan.found.classifier:
                progress = self.state.progress.model_copy(update={"round": record.round})
                self.state = replace(self.state, progress=progress)
                return record
        self.state = await screen_new_sites(self._aggregator.dispatcher, self.state)
        self.state, record = await train_round(self._aggregator, self.model_spec, self.state)
        return record

    async def finalize(self, number: int = 1, *, synthetic: bool = False) -> RunOutput:
        """Build and evaluate model `number` from the smoothed weights."""
        self._status.set_phase("judging")
        state, plan = self.state, self.plan
        counts: SiteCounts = {}
        groups = {k: g for k, g in state.fitted.items() if k not in ("stand_ins", SKETCH_GROUP)}
        if plan.found.classifier:
            weights, counts = await self._score_validation_sets()
            groups |= self.model_spec.to_model_file_groups(weights)
        provenance: RunMetrics = {
            "run": state.progress.run,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "fedids": version("fedids"),
            "sites": len(state.progress.available_sites),
            "synthetic": synthetic,
            "epsilon": plan.privacy.epsilon,
        }
        if self._conversations:
            nested = await self._conversations.finalize(state)
            provenance["conversation_model"] = nested.header.model_dump(mode="json")[
                "conversation_summary"
            ]
            groups["conversation"] = {"file": np.frombuffer(nested.to_bytes(), np.uint8)}
        threshold = 0.5  # at which an autoencoder is calibrated
        if counts and not plan.is_anomaly:
            threshold = evaluation.select_alert_threshold(counts, plan.alert_fpr)
        header = ModelHeader(
            plan=plan, number=number, threshold=threshold, provenance={**provenance}
        )
        metrics = self._evaluate_model(model := Model(header, groups), counts)
        metrics["set_aside"] = {name: str(e) for name, e in state.progress.exclusions.items()}
        self._status.set_metrics(metrics)
        metrics = metrics | cast(RunMetrics, evaluation.evaluate_sites(counts, plan, threshold))
        summary: RunMetrics = {
            "model": number,
            "threshold": threshold,
            "plan": plan.to_flat_dict(mode="json") | {"rounds": plan.rounds_to_train},
            "parameters": self.model_spec.parameters.size,
            "seconds": time.perf_counter() - self._started_at,
            "bytes_sent": self._status.bytes_sent - self._initial_bytes[0],
            "bytes_received": self._status.bytes_received - self._initial_bytes[1],
        }
        return RunOutput(model, metrics | self._report_limits() | provenance | summary)

    async def compare_at_sites(self, old: Model, new: Model) -> Array:
        """Score both models on the validation sets, in the layout that `acceptance` defines."""
        tasks = [pb.Task.Compare(model_file=model.to_bytes()) for model in (old, new)]
        old_counts, new_counts = [await self._collect_counts({}, compare=task) for task in tasks]
        scores = []
        for name in filter(old_counts.__contains__, new_counts):
            before, after = old_counts[name]["confusion"], new_counts[name]["confusion"]
            if np.array_equal(before.sum(1), after.sum(1)):  # or the site scored different flows
                scores.append(np.stack([after.sum(1), before.diagonal(), after.diagonal()], 1))
        return np.reshape(scores, (-1, len(self.plan.found.classes), 3))

    def _report_limits(self) -> RunMetrics:
        """Log and return where the weight limit and `update_limit` have changed the average."""
        progress, plan = self.state.progress, self.plan
        if plan.privacy.secure:
            return {"capped_sites": None, "clipped_share": None}
        site_rows = {n: r for n, r in progress.site_rows.items() if n not in progress.exclusions}
        if capped := [
            name for name, rows in site_rows.items() if plan.get_update_weight(rows) < rows
        ]:
            message = (
                "The guards limited the weight of %s to %d rows; guards=false lifts the limit."
            )
            log.warning(message, ", ".join(capped), plan.found.most_rows)
        if share := progress.clipped_count / max(progress.update_count, 1):
            level = logging.WARNING if share > MAX_QUIET_CLIPPED_SHARE else logging.INFO
            message = "update_limit=%g clipped %d of %d updates."
            counts = progress.clipped_count, progress.update_count
            log.log(level, message, plan.aggregation.update_limit, *counts)
        return {"capped_sites": capped, "clipped_share": share}

    def _evaluate_model(self, model: Model, counts: SiteCounts) -> RunMetrics:
        plan, threshold, margins = self.plan, model.header.threshold, None
        metrics: RunMetrics = {"evaluated_on": "nothing"}
        validation_metrics = self._compute_metrics(counts)
        if self.test is not None and model.has_classifier:
            metrics = cast(RunMetrics, model.evaluate([self.test]))
            metrics["evaluated_on"], metrics["held_back"] = "test", validation_metrics
        elif validation_metrics:
            rates = evaluation.compute_alert_rates(counts, plan, threshold)
            metrics = cast(RunMetrics, {**validation_metrics, "evaluated_on": "held_back", **rates})
            margins = evaluation.compute_alert_margins(counts, plan, threshold)
        metrics["failure"] = acceptance.find_failure(metrics, margins)
        return metrics

    async def _evaluate(self) -> scoring.Metrics | None:
        weights = self.state.smoothed
        if not self._test or self.plan.is_anomaly:
            weights, counts = await self._score_validation_sets()
            if not self._test:
                return self._compute_metrics(counts)
        scores = compute_softmax(self.model_spec.compute_logits(weights, self._test.x))
        return scoring.compute_metrics_from_scores(self._test.y, scores, self.plan.found.classes)

    async def _score_validation_sets(self) -> tuple[Weights, SiteCounts]:
        """Return the weights to publish, with an autoencoder's threshold set, and their counts."""
        spec, weights = self.model_spec, self.state.smoothed
        weights = anomaly.set_log_threshold(spec.buffers, weights, anomaly.MIN_LOG_THRESHOLD)
        groups = self.state.pipeline.groups | spec.to_groups(weights)
        body = pb.Task.Evaluate(after_round=self.state.progress.round)
        counts = await self._collect_counts(groups, evaluate=body)
        if self.plan.is_anomaly:
            log_threshold, counts = anomaly.calibrate_threshold(counts, self.plan.alert_fpr)
            weights = anomaly.set_log_threshold(spec.buffers, weights, log_threshold)
        return weights, counts

    async def _collect_counts(self, groups: TensorGroups, **body: Any) -> SiteCounts:
        task = build_task(self.state.progress.run, self.plan, groups, **body)
        return await self._aggregator.aggregate_counts(task, self.plan) if self.plan.holdout else {}

    def _compute_metrics(self, counts: SiteCounts) -> scoring.Metrics | None:
        if not counts:
            return None
        total = evaluation.sum_counts(counts)
        return scoring.compute_metrics_from_counts(total, self.plan.found.classes)


def _create_aggregator(
    plan: Plan, dispatcher: TaskDispatcher, journal: SumJournal | None
) -> Aggregator:
    aggregator_class = SecureAggregator if plan.privacy.secure else PlainAggregator
    return aggregator_class(dispatcher, journal or SumJournal())
