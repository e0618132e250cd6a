"""The interface through which a run obtains every aggregate of its sites' data."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

from fedids_common.features import Pipeline
from fedids_common.plan import Plan
from fedids_common.statistics.base import Statistic
from fedids_common.strategies.base import Global
from fedids_common.tensors import Array, Tensors
from fedids_common.training.model_spec import ModelSpec
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.buffer import UpdateBuffer
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import TaskAssigner, TaskDispatcher
from fedids_server.guards.exclusion import exclude_sites
from fedids_server.masking.journal import SumJournal
from fedids_server.status import Exclusion

type SiteCounts = dict[str, Tensors]  # prediction counts, by site


class UpdateSummary(NamedTuple):
    row_count: int = 0
    loss: float = 0
    staleness: int = 0  # the number of rounds that ended while the site trained
    is_clipped: bool = False


class AggregatedUpdates(NamedTuple):
    sites: dict[str, UpdateSummary]  # whose updates were accepted; zeros if they are masked
    loss: float
    # Maps the number of available sites to the next global model and its buffers.
    finish: Callable[[int], tuple[Global, Array]]
    checked: dict[str, Exclusion | None]  # the result of each poisoning check; None if it passed


@dataclass(frozen=True)
class Aggregator(ABC):
    """A sender of tasks that validates the sites' replies and returns their aggregate."""

    min_sites: ClassVar[int] = 1  # in a round
    dispatcher: TaskDispatcher
    journal: SumJournal
    # By run id. Under `buffer_size`, the copies of this instance share them.
    buffers: dict[str, UpdateBuffer[Any]] = field(default_factory=lambda: defaultdict(UpdateBuffer))
    # The sites whose statistics this instance has found to be outliers.
    outliers: dict[str, Exclusion] = field(default_factory=dict, init=False)
    # The row counts in the surveys that this instance has seen.
    site_rows: dict[str, int] = field(default_factory=dict, init=False)

    def exclude(self, site_names: Collection[str]) -> Self:
        """Return a new aggregator that sends no task to `site_names`."""
        return replace(self, dispatcher=exclude_sites(self.dispatcher, site_names))

    @abstractmethod
    def get_run_id(self, plan: Plan) -> str:
        """Return the id for a run of `plan` that has no checkpoint yet."""

    @abstractmethod
    async def aggregate_surveys(self, task: pb.Task, plan: Plan) -> Plan:
        """Return `plan`, completed from the sites' classes and columns."""

    @abstractmethod
    async def aggregate_statistic(
        self, task: pb.Task, plan: Plan, pipeline: Pipeline, statistic: Statistic
    ) -> Tensors | None:
        """Return `statistic` over all sites' rows, or None if there are no rows."""

    @abstractmethod
    async def aggregate_counts(self, task: pb.Task, plan: Plan) -> SiteCounts:
        """Return the prediction counts of the non-empty validation sets."""

    @abstractmethod
    async def aggregate_updates(
        self, assign_tasks: TaskAssigner, model_spec: ModelSpec, state: Checkpoint
    ) -> AggregatedUpdates:
        """Aggregate the updates of the round that follows `state`."""
