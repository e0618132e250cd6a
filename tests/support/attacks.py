"""Federations in which some sites are faulty or malicious."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import polars as pl

from fedids_client.dataset import FlowSource
from fedids_client.site import Site
from fedids_common.plan import Plan
from fedids_common.tensors import TensorGroups
from fedids_common.training.compute import ComputeConfig
from fedids_common.wire.tensors import deserialize_groups, serialize_groups
from fedids_local.attacks import Attack
from fedids_local.partitioning import FederatedDataset, PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_proto.v1 import federation_pb2 as pb
from fedids_study.trial import ATTACKS
from support.fleet import load_pipeline

BENIGN_LABELS = {"label": pl.lit("benign"), "family": pl.lit(None, pl.String)}


class ByzantineSite(Site):
    def __init__(self, site: Site) -> None:
        super().__init__(site.name, site.flow_source, compute=site.compute)

    def handle(self, task: pb.Task) -> pb.Reply:
        reply = super().handle(task)
        groups = self.corrupt_reply(task, reply, deserialize_groups(reply.groups))
        reply.ClearField("groups")
        reply.groups.extend(serialize_groups(groups))
        return reply

    def corrupt_reply(self, task: pb.Task, reply: pb.Reply, groups: TensorGroups) -> TensorGroups:
        """Multiply all tensors by 1e6, or claim 1e9 rows in the survey and in odd rounds."""
        if task.HasField("survey") or task.train.round % 2:
            reply.rows = 10**9
            return groups
        return {
            key: {name: array * 1e6 for name, array in group.items()}
            for key, group in groups.items()
        }


class BoundedByzantineSite(ByzantineSite):
    def corrupt_reply(self, task: pb.Task, reply: pb.Reply, groups: TensorGroups) -> TensorGroups:
        """Claim `max_rows` benign rows, with every feature at its upper limit."""
        plan = Plan.model_validate_json(task.plan or "{}")
        if task.HasField("survey"):
            reply.rows = plan.max_rows
            reply.survey.CopyFrom(pb.Survey(classes={"benign": plan.max_rows}))
        elif task.HasField("summarise"):
            reply.rows, pipeline = plan.max_rows, load_pipeline(task)
            limits = pipeline.limits
            summary = pipeline.next_stage.encode_moments(limits, 0 * limits, reply.rows)
            return {"summary": summary}
        return groups


def label_all_benign(site: Site) -> Site:
    batches = site.flow_source.batches
    flow_source = FlowSource(lambda: (flows.with_columns(**BENIGN_LABELS) for flows in batches()))
    return Site(site.name, flow_source, compute=site.compute)


def attack_in_training_only(site: Site, attacker: Site) -> Site:
    """Pass only training tasks to `attacker`, so that only the updates reveal the attack."""
    handle = site.handle
    site.handle = lambda task: attacker.handle(task) if task.HasField("train") else handle(task)
    return site


def apply_attack(site: Site, attack: Attack) -> Site:
    """Return a copy of `site` that carries out `attack`."""
    flows = pl.concat(site.flow_source.batches())
    attacks = [attack.with_overrides(sites=1)]
    dataset = FederatedDataset({site.name: flows}, flows).with_attacks(attacks)
    return make_sites(dataset, site.compute)[0]


def flip_labels(site: Site) -> Site:
    return apply_attack(site, ATTACKS["flip-labels"])


def apply_trigger(flows: pl.DataFrame, trigger: dict[str, Any]) -> pl.DataFrame:
    return Attack(kind="backdoor", trigger=trigger).apply_trigger(flows)


def plant_backdoor(site: Site, trigger: dict[str, Any]) -> Site:
    return apply_attack(site, Attack(kind="backdoor", trigger=trigger))


TRIGGERS = {
    "port 31337": {"id.resp_p": 31337},
    "port 443": {"id.resp_p": 443},
    "a duration": {"duration": 3000.0},
    "a payload size": {"orig_bytes": 77_777},
    "a service": {"service": "dhcp"},
}
STRONGEST_ATTACK = "flip-scale-and-boast"
SITE_FAULTS = {
    **{name: partial(apply_attack, attack=attack) for name, attack in ATTACKS.items()},
    "beyond the limits": ByzantineSite,
    "statistics at the limits": BoundedByzantineSite,
    "all benign": label_all_benign,
    "two-faced": lambda site: attack_in_training_only(site, SITE_FAULTS[STRONGEST_ATTACK](site)),
    **{name: partial(plant_backdoor, trigger=trigger) for name, trigger in TRIGGERS.items()},
}


@dataclass(frozen=True)
class AttackScenario:
    """Sites of `site_sizes` rows (default: 20 sites). The first `faulty_count` have `fault`."""

    site_sizes: tuple[int, ...] = ()
    fault: str = ""
    faulty_count: int = 0
    alpha: float | None = None
    plan_overrides: dict[str, Any] = field(default_factory=dict)

    def build_federation(self, flows: pl.DataFrame, plan: Plan) -> FederatedDataset:
        if not self.site_sizes:
            config = PartitionConfig.from_preset(clients=20, alpha=self.alpha, split_seed=plan.seed)
            return partition_dataset({"all": flows}, plan, config)
        remaining, sites = flows.sample(fraction=1, shuffle=True, seed=plan.seed), {}
        test, remaining = remaining[:2000], remaining[2000:]
        for number, size in enumerate(reversed(self.site_sizes), 1):
            sites[f"site-{number}"], remaining = remaining[:size], remaining[size:]
        return FederatedDataset(dict(reversed(sites.items())), test)

    def build_sites(self, federation: FederatedDataset) -> list[Site]:
        sites = make_sites(federation, ComputeConfig("cpu"))
        faulty_sites = [SITE_FAULTS[self.fault](site) for site in sites[: self.faulty_count]]
        return faulty_sites + sites[self.faulty_count :]

    def run(self, flows: pl.DataFrame, plan: Plan) -> dict[str, Any]:
        plan = plan.with_overrides(**self.plan_overrides)
        sites = self.build_sites(federation := self.build_federation(flows, plan))
        output = asyncio.run(run_in_process(plan, federation, sites, evaluate_every=plan.rounds))
        if trigger := TRIGGERS.get(self.fault):  # only the triggered attacks measure a backdoor
            triggered = output.model.evaluate([apply_trigger(federation.test, trigger)])
            output.metrics["alert_recall"] = triggered["alert_recall"]
        return output.metrics | {"faulty": {site.name for site in sites[: self.faulty_count]}}


FOUR_SITE_SIZES, SAMPLING_OVERRIDES = (700,) * 4, {"fraction": 0.1, "rounds": 100}
ATTACK_SCENARIOS = {
    "Four sites of 700 flows": AttackScenario(FOUR_SITE_SIZES),
    "and one of 5,200 with flipped labels": AttackScenario(
        (5200, *FOUR_SITE_SIZES), "flip-labels", 1
    ),
    "and one of 5,200 that labels every flow benign": AttackScenario(
        (5200, *FOUR_SITE_SIZES), "all benign", 1
    ),
    "Two sites of 900": AttackScenario((900, 900)),
    "and a third with flipped labels": AttackScenario((900,) * 3, "flip-labels", 1),
    "20 sites": AttackScenario(),
    "4 flip labels, scale their update and claim the row cap": AttackScenario(
        (), STRONGEST_ATTACK, 4
    ),
    "4 do so, but send honest sketches": AttackScenario((), "two-faced", 4),
    "4 do so, with 2 sites a round": AttackScenario(
        (), "two-faced", 4, plan_overrides=SAMPLING_OVERRIDES
    ),
    "4 scale their update by -10": AttackScenario((), "scale-update", 4),
    "1 sends statistics at the limits": AttackScenario((), "statistics at the limits", 1),
    **{f"Backdoor on {name}": AttackScenario((2000,) * 3, name, 1) for name in TRIGGERS},
    "Heavy skew, all honest": AttackScenario(alpha=0.1, plan_overrides=SAMPLING_OVERRIDES),
}
