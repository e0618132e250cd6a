"""A strategy: hooks that operate on flat float32 vectors. The default hooks implement FedAvg."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedids_common.plan import Plan
from fedids_common.tensors import Array, Tensors
from fedids_common.updates.update import Update

STRATEGY_FIELDS = ("hostile", "proximal", "server_momentum", "server_rate")


class Trained(NamedTuple):
    parameters: Array
    steps: int
    rate: float  # this round's local learning rate


class Nudge(NamedTuple):
    """A gradient correction: local training adds `pull * parameters + offset` to each gradient."""

    pull: float = 0.0
    offset: Array | None = None


@dataclass(frozen=True)
class Local:
    """A site's result. `extra` is sent to the server, and `kept` is stored for the next round."""

    parameters: Array
    extra: Tensors = field(default_factory=dict)
    kept: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Global:
    """The server's state. `shared` is sent to sites with the parameters, and `private` is not."""

    parameters: Array
    shared: Tensors = field(default_factory=dict)
    private: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Round:
    plan: Plan
    average: Array  # the sites' parameters, weighted by n_k or merged by `Strategy.combine`
    sums: Tensors  # the totals of `Strategy.summands`
    sites: int  # the number of accepted updates
    rows: int
    population: int  # the number of sites that were available for sampling


class Candidates(NamedTuple):
    """The sites from which `Strategy.select` chooses."""

    round: int
    names: list[str]  # in a seeded random order
    size: int  # the number of sites that the plan's `fraction` would sample
    rows: dict[str, int]  # 0 for a site that has sent no survey
    losses: dict[str, float]  # of each site's last update; infinite before its first


class SiteVectors(list[Array]):
    """The vectors that `Strategy.combine` merges. Each attribute has one value for each vector."""

    def __init__(self, vectors: Sequence[Array], names: list[str], rows: list[int]) -> None:
        super().__init__(vectors)
        self.names, self.rows = names, rows


def get_zero_nudge(plan: Plan, model: Global, kept: Tensors) -> Nudge:
    return Nudge()


def send_parameters(plan: Plan, model: Global, kept: Tensors, trained: Trained) -> Local:
    return Local(trained.parameters)


def get_extras(plan: Plan, model: Global, update: Update) -> Tensors:
    return update.extra


def use_average(model: Global, this: Round) -> Global:
    return Global(this.average)


@dataclass(frozen=True)
class Strategy:
    # Called at a site, before and after local training.
    before: Callable[[Plan, Global, Tensors], Nudge] = get_zero_nudge
    after: Callable[[Plan, Global, Tensors, Trained], Local] = send_parameters
    # Returns the tensors, besides the weights, that are summed over all updates.
    summands: Callable[[Plan, Global, Update], Tensors] = get_extras
    # Replaces the n_k-weighted mean, which makes the server keep every update in memory.
    # It is also applied to buffers, such as BatchNorm statistics; `advance` is not.
    combine: Callable[[Plan, SiteVectors], Array] | None = None
    advance: Callable[[Global, Round], Global] = use_average
    # Names of parameter-sized vectors that sites receive in `shared` and return in `extra`.
    exchanges: tuple[str, ...] = ()
    # A plug-in's settings and their defaults. `plan.own` has their values during a run.
    settings: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    # Replaces uniform sampling. It returns the names of the sites that train in a round.
    select: Callable[[Plan, Global, Candidates], Sequence[str]] | None = None
    # Those of STRATEGY_FIELDS that the hooks read. A grid refuses to vary the others.
    plan_fields: tuple[str, ...] = STRATEGY_FIELDS

    def create_zero_exchanges(self, size: int) -> Tensors:
        return {name: np.zeros(size, np.float32) for name in self.exchanges}
