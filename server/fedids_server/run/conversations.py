"""The conversation model's part of a run, which uses the same aggregators and round function."""

from dataclasses import replace

import numpy as np

from fedids_common.conversations.plan import derive_conversation_plan
from fedids_common.features.conversation import MIN_THRESHOLDS
from fedids_common.model.file import ConversationSummary, Model, ModelHeader
from fedids_common.training.architecture import Architecture
from fedids_common.training.model_spec import ModelSpec
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.base import Aggregator
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import build_task
from fedids_server.guards.exclusion import notify_excluded
from fedids_server.run import evaluation
from fedids_server.run.initialization import initialize_run
from fedids_server.run.rounds import train_round
from fedids_server.run.screening import screen_new_sites
from fedids_server.status import RoundRecord


class ConversationRun:
    def __init__(self, flow_aggregator: Aggregator, state: Checkpoint) -> None:
        self._all_sites, self.state = _with_own_journal(flow_aggregator), state
        architecture = Architecture.from_plan(state.progress.plan, state.pipeline.width)
        self._model_spec = ModelSpec(architecture)

    @staticmethod
    async def initialize(flow_aggregator: Aggregator, flow_state: Checkpoint) -> Checkpoint:
        """Return the state before round 1 for the run of `flow_state`."""
        aggregator = _select_sites(_with_own_journal(flow_aggregator), flow_state)
        try:
            return await initialize_run(
                aggregator, derive_conversation_plan(flow_state.progress.plan)
            )
        finally:
            aggregator.journal.release_run_id()

    async def train_round(self, flow_state: Checkpoint) -> RoundRecord:
        previous = self.state.progress.exclusions
        self.state = await screen_new_sites(self._get_aggregator(flow_state).dispatcher, self.state)
        aggregator = self._get_aggregator(flow_state)
        self.state, record = await train_round(aggregator, self._model_spec, self.state)
        exclusions = self.state.progress.exclusions
        added = {name: exclusions[name] for name in exclusions.keys() - previous}
        await notify_excluded(self._all_sites.dispatcher, added)
        return record

    async def finalize(self, flow_state: Checkpoint) -> Model:
        """Set the two thresholds from the sites' held-out conversations, and build the model."""
        state, progress, plan = self.state, self.state.progress, self.state.progress.plan
        outcomes, hours = [], 0.0
        for hides_names, threshold in enumerate(MIN_THRESHOLDS):
            groups = self._model_spec.to_groups(state.smoothed)
            groups["mode"] = {"hides_names": np.array([hides_names], np.float32)}
            task = build_task(progress.run, plan, groups, evaluate=pb.Task.Evaluate())
            fpr = recall = None
            # A benign row of the counts stands for one held-out device-hour.
            if counts := await self._get_aggregator(flow_state).aggregate_counts(task, plan):
                target = plan.conversation_alert_rate / 24
                threshold = max(threshold, evaluation.select_alert_threshold(counts, target))
                rates = evaluation.compute_alert_rates(counts, plan, threshold)
                fpr, recall = rates["alert_fpr"], rates["alert_recall"]
                hours = evaluation.sum_counts(counts)["confusion"][0].sum() / plan.holdout
            outcomes.append((threshold, fpr and 24 * fpr, recall))
        thresholds, false_alerts, recalls = zip(*outcomes, strict=True)
        summary = ConversationSummary(
            sites=len(progress.available_sites),
            device_days=round(hours / 24, 1),
            thresholds=thresholds,
            false_alerts_per_device_day=false_alerts,
            recall_of_generated=recalls,
            set_aside={name: str(exclusion) for name, exclusion in progress.exclusions.items()},
        )
        header = ModelHeader(plan=plan, conversation_summary=summary)
        return Model(header, self._model_spec.to_model_file_groups(state.smoothed))

    def _get_aggregator(self, flow_state: Checkpoint) -> Aggregator:
        return _select_sites(self._all_sites, flow_state, self.state)


def _select_sites(aggregator: Aggregator, *states: Checkpoint) -> Aggregator:
    """Leave out the sites that any of `states` excludes, and keep the replies out of `status`."""
    aggregator = replace(aggregator, dispatcher=replace(aggregator.dispatcher, records_flows=False))
    return aggregator.exclude({name for state in states for name in state.progress.exclusions})


def _with_own_journal(flow_aggregator: Aggregator) -> Aggregator:
    """Give the run its own journal, since each round discards a journal's other sums."""
    return replace(flow_aggregator, journal=flow_aggregator.journal.open_nested("conversations"))
