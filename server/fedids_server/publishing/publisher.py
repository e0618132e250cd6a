"""The publication of each finished run's model, and the operator's overrides."""

import logging
from pathlib import Path

import numpy as np

from fedids_base.files import check_output_paths
from fedids_common.model.acceptance import EvaluatedModel, find_regression
from fedids_common.model.file import Model
from fedids_server.dispatch import TaskDispatcher
from fedids_server.guards.reference_set import ReferenceSet
from fedids_server.membership.client_manager import ClientManager
from fedids_server.options import ServerOptions
from fedids_server.publishing.delivery import ModelDelivery
from fedids_server.publishing.registry import ModelRegistry, OperatorDecision
from fedids_server.publishing.regression_set import RegressionSet
from fedids_server.run.run import RunMetrics, RunOutput, TrainingRun
from fedids_server.status import RoundRecord

log = logging.getLogger(__name__)


class ModelPublisher:
    def __init__(
        self,
        directory: Path,
        options: ServerOptions,
        clients: ClientManager,
        dispatcher: TaskDispatcher,
    ) -> None:
        self._options, self._status = options, dispatcher.status
        self.registry = ModelRegistry(directory)
        self.registry.delete_temporary_files()
        if options.out and not self.registry.has_published(options.out / "model.fedids"):
            names = ["model.fedids"] if self.registry.current else ["model.fedids", "metrics.json"]
            check_output_paths(*(options.out / name for name in names), overwrite=options.overwrite)
        self.delivery = ModelDelivery(clients, dispatcher, self.registry)
        self._broadcast()

    async def publish_run(self, run: TrainingRun, history: list[RoundRecord]) -> RunOutput | None:
        """Finalize `run` and publish or withhold its model. Return None if it was stored before."""
        registry, output = self.registry, None
        if not (number := registry.find_run_model(run.state.progress.run)):
            number = registry.get_last_number() + 1
            output = await run.finalize(number, synthetic=self._options.synthetic)
            output.metrics["history"] = [vars(record) for record in history]
            await self._review_and_store(run, output)
        if number in registry.list_numbers():
            registry.make_current(number)
            if registry.decision.chosen:
                registry.save_decision(OperatorDecision())
            log.info("Published model %d.", number)
        self._broadcast()
        return output

    def rollback(self, number: int) -> int:
        """Select model `number` (0: the previous one), and reject later ones until data changes."""
        published = self.registry.list_numbers()
        number = number or max((n for n in published if n < self._status.model), default=0)
        return self._select_model(number, tuple(n for n in published if n > number))

    def publish(self, number: int) -> int:
        """End any rollback, and publish model `number` unless it is 0."""
        if not number:
            self.registry.save_decision(OperatorDecision(chosen=self.registry.decision.chosen))
            self._broadcast()
            return self._status.model
        self.registry.release(number)
        return self._select_model(number, ())

    def _select_model(self, number: int, rejected: tuple[int, ...]) -> int:
        self.registry.get_validated(number)
        self.registry.save_decision(OperatorDecision(chosen=number, rejected=rejected))
        self.registry.make_current(number)
        self._broadcast()
        return number

    async def _review_and_store(self, run: TrainingRun, new: RunOutput) -> None:
        registry, excluded = self.registry, run.state.progress.exclusions.keys()
        reference_set = ReferenceSet.from_groups(run.state.fitted).exclude(excluded)
        regression_set = RegressionSet.from_reference_set(reference_set, new.model.pipeline)
        reason = new.metrics["failure"] and f"of no use: {new.metrics['failure']}"
        if reason and not run.plan.aggregation.guards:
            log.warning("Model %d is %s.", new.model.header.number, reason)
            reason = ""
        if current := registry.current:
            members = self._status.sites.keys() - excluded
            older = registry.read_regression_set(current.number).select(new.model, members)
            old = _to_evaluated(current.load(), registry.read_metrics(current.number))
            candidate = _to_evaluated(new.model, new.metrics)
            regression = await find_regression(
                old, candidate, run.test, run.compare_at_sites, older.compare_models
            )
            reason, regression_set = regression or reason, regression_set.merge(older)
        # This check is last, because the operator may roll back during the evaluation.
        new.metrics["withheld"] = reason = reason or self._check_rollback(new.model)
        registry.store(new.model, new.metrics, regression_set)
        if reason:
            log.warning("Withheld model %d, which is %s.", new.model.header.number, reason)

    def _check_rollback(self, new: Model) -> str:
        for number in self.registry.decision.rejected:
            if (old := self.registry.get(number)) and _has_same_data(old.load(), new):
                return f"from the same data as model {number}, whose rollback is still in effect"
        return ""

    def _broadcast(self) -> None:
        registry, status = self.registry, self._status
        withheld, last = registry.list_withheld(), registry.get_last_number()
        status.models_withheld, status.latest_withheld = len(withheld), ""
        if last in withheld:
            status.latest_withheld = f"Model {last} is {registry.read_metrics(last)['withheld']}."
        if current := registry.current:
            metrics = registry.read_metrics(current.number)
            metrics.pop("history", None)  # these two grow with the run, and `status` is a message
            metrics.pop("per_site", None)
            status.model, status.models_published = current.number, len(registry.list_numbers())
            status.rolled_back = bool(registry.decision.rejected)
            status.set_metrics(metrics)
            if self._options.out:
                registry.export(current, self._options.out)
            self.delivery.start_all()


def _to_evaluated(model: Model, metrics: RunMetrics) -> EvaluatedModel:
    return EvaluatedModel(model, metrics.get("held_back") or metrics, metrics["sites"])


def _has_same_data(old: Model, new: Model) -> bool:
    """Compare the class priors and the first feature stage. Privacy noise hides any change."""
    if new.header.plan.privacy.epsilon:
        return True
    old_stage, new_stage = (model.pipeline.fitted[0] for model in (old, new))
    return (
        old.header.plan.found.prior == new.header.plan.found.prior
        and old_stage.keys() == new_stage.keys()
        and all(np.array_equal(old_stage[name], new_stage[name]) for name in old_stage)
    )
