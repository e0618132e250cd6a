"""A trial is one method, run in one scenario with one seed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fedids_common.plan import Plan
from fedids_common.planning.presets import PRESETS, make_plan
from fedids_local.attacks import Attack
from fedids_local.partitioning import PartitionConfig

EXPERIMENTS = ("exp1", "exp2", "exp3")
PARTITIONS = {"centralized": "centralised", "iid": "IID", "dirichlet": "non-IID"}
ATTACKER_COUNT = 4
ATTACKS = {
    "flip-labels": Attack(kind="flip-labels", sites=ATTACKER_COUNT),
    "scale-update": Attack(kind="scale-update", sites=ATTACKER_COUNT),
    "flip-scale-and-boast": Attack(
        kind="flip-labels", sites=ATTACKER_COUNT, scale=1000, inflate_row_count=True
    ),
}


@dataclass(frozen=True)
class Scenario:
    """The task, partition and test split of one of the paper's experiments."""

    experiment: str
    partition: str
    title: str = ""
    split_by_time: bool = False
    held_out_capture: str | None = None
    held_out_family: str | None = None
    attack: str | None = None  # a key of ATTACKS
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    alpha: float | None = None  # replaces the Dirichlet alpha of the experiment

    @property
    def held_out(self) -> str | None:
        """The capture or attack family that the test set has and training lacks."""
        return self.held_out_capture or self.held_out_family

    @property
    def partition_label(self) -> str:
        return PARTITIONS[self.partition] + (f", alpha {self.alpha}" if self.alpha else "")

    @property
    def name(self) -> str:
        return self.title or f"{self.experiment} {self.partition_label}"


@dataclass(frozen=True)
class Method:
    name: str
    preset: str | None = "default"  # None selects the preset of the scenario's experiment
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    algorithm: str = "federated"  # or "fine-tuned", or a key of baselines.BASELINES
    view: str | None = None  # a key of views.VIEWS


@dataclass(frozen=True)
class Trial:
    suite: str
    scenario: Scenario
    method: Method
    plan: Plan = field(hash=False)
    partition_config: PartitionConfig

    @classmethod
    def from_scenario(
        cls, suite: str, scenario: Scenario, method: Method, **overrides: Any
    ) -> Self:
        paper_plan = PRESETS[scenario.experiment].plan
        settings = {"task": paper_plan.task, "fraction": paper_plan.fraction}
        config = PartitionConfig.from_preset(scenario.experiment, partition=scenario.partition)
        config = config.with_overrides(alpha=scenario.alpha)
        if scenario.partition == "centralized" or method.algorithm == "trees":
            config = PartitionConfig(partition="centralized", subset=config.subset)
            settings["fraction"] = 1
        preset = method.preset or scenario.experiment
        plan = make_plan(preset, **{**settings, **scenario.overrides, **method.overrides})
        plan = config.adapt_plan(plan.with_overrides(**overrides))
        return cls(suite, scenario, method, plan, config)

    def with_split_seed(self, split_seed: int | None) -> Self:
        config = self.partition_config.with_overrides(split_seed=split_seed)
        return replace(self, partition_config=config)

    def format_seeds(self) -> str:
        return f"seed {self.plan.seed}, split seed {self.partition_config.split_seed}"

    def to_config(self) -> dict[str, Any]:
        """Return all settings that determine the result. Trials with equal settings run once."""
        return {
            "plan": self.plan.to_flat_dict(mode="json", exclude_defaults=True),
            "cut": self.partition_config.to_record(),
            "method": self.method.algorithm,
            "view": self.method.view,
            "by_time": self.scenario.split_by_time,
            "held_out": self.scenario.held_out,
            "attack": self.scenario.attack,
        }

    @property
    def attacks(self) -> tuple[Attack, ...]:
        name = self.scenario.attack
        return (ATTACKS[name],) if name else self.partition_config.attacks or ()

    @property
    def is_full_paper_run(self) -> bool:
        paper_plan = PRESETS[self.scenario.experiment].plan
        return self.method.preset is None and self.plan.rounds >= paper_plan.rounds

    @property
    def estimated_cost(self) -> float:
        """The approximate duration, in epochs of a small network on all training flows."""
        epochs = self.plan.rounds * self.plan.local.epochs * self.plan.fraction
        return epochs * (6 if self.plan.network == "residual" else 1)
