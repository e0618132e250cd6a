"""A site's state during one run: its data, examples and trainer, and what it keeps per round."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fedids_base.files import write_atomically
from fedids_client.dataset import FlowSource, LocalDataset, redact_read_errors
from fedids_client.postprocessing import Postprocessor
from fedids_common.features import Pipeline
from fedids_common.model.file import Model
from fedids_common.plan import Plan
from fedids_common.storage.bundle import BundleFormat, CorruptBundleError
from fedids_common.strategies import STRATEGIES
from fedids_common.tensors import TensorGroups, Tensors
from fedids_common.training.architecture import Architecture
from fedids_common.training.compute import ComputeConfig
from fedids_common.training.examples import Examples
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer, get_shared_trainer
from fedids_common.wire.tensors import TensorSchema
from fedids_proto.v1 import federation_pb2 as pb

log = logging.getLogger(__name__)
FORMAT = BundleFormat("site memory", 1)


class ClientStateStore:
    """Training state from before and after the last round, whose update may not be accepted."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._groups: TensorGroups = {}
        if path and path.exists():
            try:
                self._groups = FORMAT.unpack(path.read_bytes(), path)[1]
            except CorruptBundleError:
                log.warning("%s is damaged, so this site's training state is reset.", path)

    def load_state(self, run_id: str, round_number: int) -> TensorGroups:
        prefix = _get_prefix(run_id, round_number)
        return {k.removeprefix(prefix): v for k, v in self._groups.items() if k.startswith(prefix)}

    def load_personal_tensors(self, run_id: str) -> Tensors:
        """Return the weights that the site kept for itself in its latest round of `run_id`."""
        last_round = max((int(key.split(".")[1]) for key in self._groups), default=0)
        return self.load_state(run_id, last_round).get("personal", {})

    def personalise_model(self, model: Model, site_name: str) -> Model | None:
        """Return the site's version of the shared `model`, if its run has left the site one."""
        if not (tensors := self.load_personal_tensors(str(model.header.provenance.get("run")))):
            return None
        return model.with_tensors(tensors, site=site_name)

    def save_state(self, run_id: str, base_round: int, new_round: int, state: TensorGroups) -> None:
        """Store `state` for `new_round`, and discard every other round except `base_round`."""
        if not any(state.values()):
            return
        states = {base_round: self.load_state(run_id, base_round), new_round: state}
        self._groups = {_get_prefix(run_id, n) + k: v for n in states for k, v in states[n].items()}
        if self._path:
            write_atomically(self._path, FORMAT.pack({}, self._groups), private=True)


def _get_prefix(run_id: str, round_number: int) -> str:
    return f"{run_id.encode().hex()}.{round_number}."


class TaskRequest(NamedTuple):
    task: pb.Task
    plan: Plan  # parsed from `task.plan`
    groups: TensorGroups  # parsed from `task.groups`


@dataclass
class RunContext:
    site_name: str
    flow_source: FlowSource
    plan: Plan  # of the run's first task, with the site's own `max_rows`
    compute: ComputeConfig
    state_store: ClientStateStore
    postprocessors: list[Postprocessor]
    custom_sampler: Callable[[], LocalDataset] | None = None  # replaces `LocalDataset.sample`
    trainer: Trainer | None = None  # of the last task that needed one
    _examples: tuple[object, Examples, Examples] | None = None

    @cached_property
    def dataset(self) -> LocalDataset:
        with redact_read_errors():
            if self.custom_sampler:
                return self.custom_sampler()
            return LocalDataset.sample(self.flow_source, self.plan, self.site_name)

    def get_examples(self, request: TaskRequest) -> tuple[Examples, Examples]:
        """Return the training and validation examples under the features fitted in `request`."""
        plan = request.plan
        cache_key = plan.found.classes, plan.features, plan.found.columns
        if not self._examples or self._examples[0] != cache_key:
            pipeline = Pipeline.from_plan(plan, request.groups)
            pipeline.validate()
            training = Examples.from_flows(self.dataset.training, plan, pipeline)
            if unused := len(self.dataset.training) - len(training):
                log.warning("Skipped %d flows that do not fit the features or classes.", unused)
            validation = Examples.from_flows(self.dataset.validation, plan, pipeline)
            self._examples = cache_key, training, validation
        return self._examples[1:]

    def get_trainer(self, request: TaskRequest) -> Trainer:
        """Return the plan's trainer, after checking that the weights in `request` match it."""
        task, plan, groups = request
        architecture = Architecture.from_plan(plan, self.get_examples(request)[0].x.shape[1])
        optimiser = Optimiser.from_plan(plan)
        trainer = get_shared_trainer(architecture, optimiser, self.compute.resolve_device())
        expected, size = trainer.model_spec.template_groups, trainer.model_spec.parameters.size
        if "strategy" in groups:
            strategy = STRATEGIES[plan.aggregation.strategy]
            expected = expected | {"strategy": strategy.create_zero_exchanges(size)}
        TensorSchema(expected).parse_vectors([g for g in task.groups if g.name in expected])
        self.trainer = trainer
        return trainer
